// `harness bench`: times a peer in each of its settings, and writes a JSON line for each.
#pragma once

#include <cmath>
#include <fstream>

#include "oracle.cuh"
#include "peer.cuh"
#include "timer.cuh"

class Bench {
 public:
  // Collective.
  Bench(const Job& job, const Peer& peer, const std::string& name, const std::string& path,
        size_t max_bytes)
      : job_(job), peer_(peer), name_(name), timer_(job) {
    if (job.rank == 0) rows_.open(path, std::ios::app);
    if (!rows_) fail("cannot write " + path);
    for (int seed = 0; seed < kRotation; ++seed) {
      operands_.push_back(Operands::with_room_for(max_bytes / sizeof(bf16), kScale));
      oracle::generate(job, operands_.back(), seed, max_bytes / sizeof(bf16));
    }
  }

  // Collective.
  void measure(const Shape& shape) {
    std::vector<Call> calls;
    for (const Operands& operands : operands_) calls.push_back({shape, operands});
    const std::vector<Setting> settings = peer_.settings(shape);
    if (settings.empty()) write(shape, R"("skipped": "the harness leaves this point out")");

    float best = INFINITY;
    for (const Setting& setting : settings) {
      if (job_.rank == 0) std::printf("Timing %s\n", setting.name().c_str()), std::fflush(stdout);
      // This warms it up, too. All ranks are refused alike, such as for want of registers.
      if (const cudaError_t refusal = peer_.launch(calls[0], setting)) {
        cudaGetLastError();
        write(shape, R"("skipped": ")" + setting.name() + ": " + cudaGetErrorString(refusal) + '"');
        continue;
      }
      job_.wait_for_stream();
      for (const Call& call : calls) call.operands.poison(shape.elements());
      const auto issue = [&](int call) { check(peer_.launch(calls[call % kRotation], setting)); };
      const std::optional<Timing> timing = timer_.time(issue, kHopeless * best);
      if (!timing) continue;
      const unsigned wrong = oracle::wrong_in(job_, calls);
      if (wrong == 0) best = std::min(best, timing->median);
      write(shape, R"("setting": ")" + setting.name() + R"(", "time_us": )" +
                       std::to_string(timing->median) + R"(, "spread_us": )" +
                       std::to_string(timing->spread) + R"(, "wrong": )" + std::to_string(wrong));
    }
  }

 private:
  // Calls rotate over this many operands, so that none finds its data left in a cache.
  static constexpr int kRotation = 4;
  static constexpr float kScale = 0.05f;
  // A setting that is so much slower than the best so far is not timed to the end.
  static constexpr float kHopeless = 1.15f;

  // Flushes, so that a later hang loses nothing.
  void write(const Shape& shape, const std::string& fields) {
    if (job_.rank != 0) return;
    rows_ << R"({"op": ")" << (shape.fused() ? shape.pattern : "all_reduce") << R"(", "method": ")"
          << name_ << R"(", "version": ")" << peer_.version()
          << R"(", "buffers": "ordinary", "sms": )" << job_.sms << R"(, "hidden": )" << shape.hidden
          << R"(, "bytes": )" << shape.bytes() << ", " << fields << "}" << std::endl;
  }

  const Job& job_;
  const Peer& peer_;
  std::string name_;
  Timer timer_;
  std::vector<Operands> operands_;
  std::ofstream rows_;
};
