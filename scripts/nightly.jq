# How scripts/nightly judges a report, and writes its jobs as JUnit XML.

def differs($name; $found; $wanted):
  select($wanted != null and $found != $wanted)
  | "\($name) is \($found | tojson), not \($wanted | tojson)";

# Each way in which a report falls short of $want. A launcher that cannot reach MPI starts lone ranks
# that all pass, which only the world size gives away.
def shortfalls($want):
  differs("status"; .status; $want.status),
  differs("backend"; .backend; $want.backend),
  differs("world_size"; .world_size; $want.world_size),
  differs("verdict.kind"; .verdict.kind; $want.kind),
  differs("verdict.culprits"; .verdict.culprits; $want.culprits),
  differs("the worst straggler"; .stragglers[0].rank; $want.straggler),
  (select(.status == "pass" and .command != "info" and (.calls_checked // 0) == 0)
    | "no call was checked");

# Stands in on the HTML page for a failure that no report of stress shows.
def stand_in($problem; $replay):
  {schema: 1, status: "failed", verdict: {message: $problem}, replay: $replay};

def xml:
  explode
  | map(if (. < 32 and . != 9 and . != 10) or . == 65534 or . == 65535 then 65533 else . end)
  | implode | @html;

def testcase:
  "    <testcase classname=\"nightly\" name=\"\(.name | xml)\" time=\"\(.seconds // 0)\">"
  + if .result == "pass" then ""
    else "<\(.result) message=\"\(.message | xml)\">\(.details // "" | xml)</\(.result)>"
    end
  + "</testcase>";

# From a list of {name, result, seconds, message, details}. A result is pass, failure, error or skipped.
def junit:
  def total($result): map(select(.result == $result)) | length;
  "<?xml version=\"1.0\" encoding=\"UTF-8\"?>",
  "<testsuites>",
  "  <testsuite name=\"symheap nightly\" tests=\"\(length)\" failures=\"\(total("failure"))\""
    + " errors=\"\(total("error"))\" skipped=\"\(total("skipped"))\">",
  (.[] | testcase),
  "  </testsuite>",
  "</testsuites>";
