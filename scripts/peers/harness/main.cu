// Runs other libraries' all-reduce kernels on MPI ranks that share one GPU.

#include <sstream>

#include "apply.cuh"
#include "bench.cuh"

namespace {

constexpr char kUsage[] =
    "usage: harness bench flashinfer|sglang SHARING ROWS.jsonl PATTERN:TOKENS:HIDDEN...\n"
    "       harness apply FOLDER";
// Larger messages get longer before they count as hung.
constexpr double kQuickBytes = 32 << 20;

Shape parse_shape(std::string text) {
  std::replace(text.begin(), text.end(), ':', ' ');
  Shape shape{};
  std::istringstream(text) >> shape.pattern >> shape.tokens >> shape.hidden;
  if (shape.tokens < 1 || shape.hidden < 1 || shape.hidden > kMaxHidden) fail(kUsage);
  if (shape.hidden % kVector != 0) fail("a row must be a multiple of 16 bytes");
  return shape;
}

const Sharing& parse_sharing(const std::string& name) {
  for (const Sharing& sharing : kSharings) {
    if (sharing.name == name) return sharing;
  }
  fail("there is no way of sharing called " + name);
}

void bench(Job& job, const std::string& name, const std::string& path,
           const std::vector<std::string>& words) {
  if (name != "flashinfer" && name != "sglang") fail(kUsage);
  std::vector<Shape> shapes;
  size_t max_bytes = 0;
  bool has_experts = false;
  for (const std::string& word : words) {
    shapes.push_back(parse_shape(word));
    max_bytes = std::max(max_bytes, shapes.back().bytes());
    has_experts |= shapes.back().has_experts();
  }
  job.hang_seconds *= std::max(1.0, max_bytes / kQuickBytes);
  const auto peer = (name == "sglang" ? open_sglang : open_flashinfer)(job, max_bytes);
  Bench bench(job, *peer, name, path, max_bytes, has_experts);
  for (size_t at = 0; at < shapes.size(); ++at) {
    bench.measure(shapes[at]);
    // scripts/peers/run counts these lines, to go on from here after a hang.
    if (job.rank == 0) std::printf("Finished %s\n", words[at].c_str()), std::fflush(stdout);
  }
}

}  // namespace

// The linker sends every call of cudaDeviceGetAttribute here, so the peers' code is unchanged.
extern "C" cudaError_t __real_cudaDeviceGetAttribute(int*, cudaDeviceAttr, int);
extern "C" cudaError_t __wrap_cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int device) {
  const cudaError_t status = __real_cudaDeviceGetAttribute(value, name, device);
  if (name == cudaDevAttrMultiProcessorCount && sms_to_report != 0) *value = sms_to_report;
  return status;
}

int main(int count, char** values) try {
  MPI_Init(&count, &values);
  const std::vector<std::string> words(values + 1, values + count);
  const bool is_bench = words.size() > 4 && words[0] == "bench";
  if (!is_bench && !(words.size() == 2 && words[0] == "apply")) fail(kUsage);
  Job job(parse_sharing(is_bench ? words[2] : "even"));
  if (is_bench) {
    bench(job, words[1], words[3], {words.begin() + 4, words.end()});
  } else {
    ::apply(job, words[1]);
  }
  job.settle();
  MPI_Finalize();
} catch (const std::exception& error) {
  fail(error.what());
}
