// Runs other libraries' all-reduce kernels on MPI ranks that share one GPU.

#include <sstream>

#include "apply.cuh"
#include "bench.cuh"

namespace {

constexpr char kUsage[] =
    "usage: harness bench flashinfer|sglang ROWS.jsonl PATTERN:TOKENS:HIDDEN...\n"
    "       harness apply FOLDER";

Shape parse_shape(std::string text) {
  std::replace(text.begin(), text.end(), ':', ' ');
  Shape shape{};
  std::istringstream(text) >> shape.pattern >> shape.tokens >> shape.hidden;
  if (shape.tokens < 1 || shape.hidden < 1 || shape.hidden % 128 != 0) fail(kUsage);
  return shape;
}

void bench(const Job& job, const std::string& name, const std::string& path,
           const std::vector<std::string>& words) {
  if (name != "flashinfer" && name != "sglang") fail(kUsage);
  std::vector<Shape> shapes;
  size_t max_bytes = 0;
  for (const std::string& word : words) {
    shapes.push_back(parse_shape(word));
    max_bytes = std::max(max_bytes, shapes.back().bytes());
  }
  const auto peer = (name == "sglang" ? open_sglang : open_flashinfer)(job, max_bytes);
  Bench bench(job, *peer, name, path, max_bytes);
  for (size_t at = 0; at < shapes.size(); ++at) {
    bench.measure(shapes[at]);
    // scripts/peers/run counts these lines, to go on from here after a hang.
    if (job.rank == 0) std::printf("Finished %s\n", words[at].c_str()), std::fflush(stdout);
  }
}

}  // namespace

int main(int count, char** values) try {
  MPI_Init(&count, &values);
  const std::vector<std::string> words(values + 1, values + count);
  const bool is_bench = words.size() > 3 && words[0] == "bench";
  if (!is_bench && !(words.size() == 2 && words[0] == "apply")) fail(kUsage);
  const Job job;
  if (is_bench) {
    bench(job, words[1], words[2], {words.begin() + 3, words.end()});
  } else {
    apply(job, words[1]);
  }
  job.settle();
  MPI_Finalize();
} catch (const std::exception& error) {
  fail(error.what());
}
