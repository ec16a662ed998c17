// `harness bench`: times a peer in each of its settings, and writes a JSON line for each.
#pragma once

#include <cmath>
#include <fstream>
#include <map>

#include "experts.cuh"
#include "oracle.cuh"
#include "peer.cuh"
#include "timer.cuh"

class Bench {
 public:
  // Collective.
  Bench(const Job& job, const Peer& peer, const std::string& name, const std::string& path,
        size_t max_bytes, bool has_experts)
      : job_(job), peer_(peer), name_(name), timer_(job) {
    if (job.rank == 0) rows_.open(path, std::ios::app);
    if (!rows_) fail("cannot write " + path);
    const size_t elements = max_bytes / sizeof(bf16);
    for (int seed = 0; seed < kRotation; ++seed) {
      operands_.push_back(Operands::with_room_for(job, elements, kScale));
      if (has_experts) operands_.back().experts = Experts::with_room_for(elements);
    }
  }

  // Collective.
  void measure(const Shape& shape) {
    std::vector<Call> calls;
    for (const Operands& operands : operands_) calls.push_back({shape, operands});
    const std::vector<Setting> settings = peer_.settings(shape);
    if (settings.empty()) write(shape, {}, field("skipped", "it has no kernel for this"));

    // A setting competes only with those that the summary shows in the same line.
    std::map<std::pair<bool, Buffers>, float> bests;
    for (const Setting& setting : settings) {
      float& best = bests.try_emplace({setting.pull, setting.buffers}, INFINITY).first->second;
      if (job_.rank == 0) {
        std::printf("Timing %s on %s buffers: %s\n", method(setting).c_str(),
                    setting.buffers_name(), setting.name().c_str());
        std::fflush(stdout);
      }
      refill(calls);
      if (const std::optional<std::string> refusal = warm_up(calls[0], setting)) {
        write(shape, setting, field("skipped", setting.name() + ": " + *refusal));
        continue;
      }
      calls[0].operands.poison(shape.elements());
      job_.settle();
      const auto issue = [&](int call) { check(peer_.launch(calls[call % kRotation], setting)); };
      const std::optional<Timing> timing = timer_.time(issue, kHopeless * best);
      if (!timing) continue;
      // Repeated sums in place overflow, so the checked ones start afresh.
      if (setting.in_place()) {
        refill(calls);
        for (int call = 0; call < kRotation; ++call) issue(call);
        job_.settle();
      }
      const unsigned wrong = oracle::wrong_in(job_, calls, setting.in_place());
      if (wrong == 0) best = std::min(best, timing->median);
      write(shape, setting,
            field("setting", setting.name()) + field("calls", timing->calls) +
                field("time_us", timing->median) + field("spread_us", timing->spread) +
                field("wrong", wrong));
    }
  }

 private:
  static constexpr float kScale = 0.05f;
  // A setting that is so much slower than the best so far is not timed to the end.
  static constexpr float kHopeless = 1.15f;

  void refill(const std::vector<Call>& calls) const {
    for (int seed = 0; seed < kRotation; ++seed) {
      const Call& call = calls[seed];
      oracle::generate(job_, call.operands, seed, call.shape.elements());
      if (call.shape.has_experts()) oracle::generate_experts(job_, call, seed);
      call.operands.poison(call.shape.elements());
    }
    job_.settle();
  }

  // Returns why the call was refused. All ranks are refused alike, such as for want of registers.
  std::optional<std::string> warm_up(const Call& call, const Setting& setting) const try {
    if (const cudaError_t refusal = peer_.launch(call, setting)) {
      cudaGetLastError();
      return cudaGetErrorString(refusal);
    }
    job_.wait_for_stream();
    return std::nullopt;
  } catch (const std::exception& refusal) {
    return refusal.what();
  }

  std::string method(const Setting& setting) const { return name_ + (setting.pull ? "_pull" : ""); }

  static std::string field(const char* key, std::string text) {
    const auto needs_escape = [](char c) { return c < ' ' || c == '"' || c == '\\'; };
    std::replace_if(text.begin(), text.end(), needs_escape, ' ');
    return std::string(", \"") + key + "\": \"" + text + '"';
  }

  template <typename Number, typename = std::enable_if_t<std::is_arithmetic_v<Number>>>
  static std::string field(const char* key, Number number) {
    return std::string(", \"") + key + "\": " + std::to_string(number);
  }

  // Flushes, so that a later hang loses nothing.
  void write(const Shape& shape, const Setting& setting, const std::string& fields) {
    if (job_.rank != 0) return;
    rows_ << R"({"op": ")" << (shape.fused() ? shape.pattern : "all_reduce") << '"'
          << field("method", method(setting)) << field("version", peer_.version())
          << field("buffers", setting.buffers_name()) << field("sharing", job_.sharing.name)
          << field("blocks", job_.blocks) << field("hidden", shape.hidden)
          << field("bytes", shape.bytes()) << fields << "}" << std::endl;
  }

  const Job& job_;
  const Peer& peer_;
  std::string name_;
  Timer timer_;
  std::vector<Operands> operands_;
  std::ofstream rows_;
};
