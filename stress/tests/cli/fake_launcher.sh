#!/usr/bin/env bash
# Stands in for a launcher and its ranks in the tests of scripts/nightly. It notes its arguments in
# ./launches, and ends as a healthy stress would, unless ./JOB.sh changes that.
set -euo pipefail
echo "$*" >>launches

previous='' fault='' victims=''
for word in "$@"; do
  case $previous in
  -n) ranks=$word ;;
  --backend) backend=$word ;;
  --inject)
    fault=$word rank=${word#*rank=}
    victims+=${victims:+,}${rank%%,*}
    ;;
  --json) report=$word ;;
  esac
  previous=$word
done
job=$(basename "$report" .json)

code=0 status=pass kind=unknown culprits=$victims stragglers='' suspects='' time_us=10
case ${fault%%:*} in
corrupt) code=1 status=wrong_result kind=wrong_output ;;
skip) code=3 status=hang kind=call_skipped ;;
stall | close) code=3 status=hang kind=not_issued ;;
block) code=3 status=hang kind=not_started ;;
stop) code=3 status=hang kind=unresponsive ;;
drop_signal) code=3 status=hang kind=signal_lost ;;
kill) code=137 status=interrupted kind=died ;;
slow) stragglers="{\"rank\": $victims}" ;;
bad_gpu) code=1 status=wrong_result suspects="{\"kind\": \"gpu\", \"ranks\": [$victims]}" ;;
slow_gpu) code=9 status=degraded suspects="{\"kind\": \"gpu\", \"ranks\": [$victims]}" ;;
mismatch)
  code=4 status=call_mismatch kind=arguments_differ
  ((ranks > 2)) || culprits=0,1
  ;;
esac
# shellcheck source=/dev/null
[[ ! -f $job.sh ]] || source "./$job.sh"

rows='' probes=
[[ $job != diagnose ]] || probes='{"kind": "gpu", "ranks": [0]}'
[[ $job != bench ]] ||
  rows='{"op": "all_reduce", "method": "one_shot", "dtype": "bf16", "bytes": 8, "time_us": '$time_us'}'
cat >"$report" <<END
{"schema": 1, "status": "$status", "backend": "$backend", "world_size": $ranks, "calls_checked": 1,
 "methods_supported": ["one_shot"], "methods_unsupported": {"two_shot_multimem": "no multicast"},
 "stragglers": [$stragglers], "suspects": [$suspects], "probes": [$probes],
 "ranks": [{"host": "a"}, {"host": "b"}],
 "verdict": {"kind": "$kind", "culprits": [$culprits]}, "results": [$rows]}
END
exit "$code"
