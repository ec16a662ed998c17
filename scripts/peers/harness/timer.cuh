// The method by which `stress bench` times everything, as docs/performance.md describes it.
#pragma once

#include <algorithm>
#include <functional>
#include <optional>

#include "job.cuh"

// Calls rotate over this many operands, so that none finds its data left in a cache.
constexpr int kRotation = 4;

// Of one call, on the slowest rank, in microseconds.
struct Timing {
  float median, spread;
  // In the graph.
  int calls;
};

// One thread a rank. `flags[r]` is rank r's array of one word a sender.
static __global__ void line_up(void* const* flags, int rank, unsigned round) {
  static_cast<volatile unsigned*>(flags[threadIdx.x])[rank] = round;
  while (static_cast<volatile unsigned*>(flags[rank])[threadIdx.x] < round) continue;
}

class Timer {
 public:
  // Collective.
  explicit Timer(const Job& job)
      : job_(job), flags_(upload(job.allocate_shared(job.ranks * sizeof(unsigned)))) {
    check(cudaEventCreate(&start_));
    check(cudaEventCreate(&end_));
  }

  // Times a graph of `issue(0)`, `issue(1)` and so on. Gives up once two replays have both taken
  // more than `hopeless_us` a call, or one has taken twice that. Collective.
  std::optional<Timing> time(const std::function<void(int)>& issue, float hopeless_us) {
    cudaGraphExec_t graph = capture(issue, kRotation);
    const float rough_us = replay(graph) / kRotation;
    check(cudaGraphExecDestroy(graph));
    if (rough_us > 2 * hopeless_us + kRoughErrorUs) return std::nullopt;

    const int within_budget = int(kGraphBudgetUs / rough_us) / kRotation * kRotation;
    const int calls = std::clamp(within_budget, kRotation, kCalls);
    graph = capture(issue, calls);
    std::vector<float> times;
    do {
      times.push_back(replay(graph) / calls);
      std::sort(times.begin(), times.end());
    } while (times.size() < kReplays && times[0] <= (times.size() == 1 ? 2 : 1) * hopeless_us);
    check(cudaGraphExecDestroy(graph));
    if (times.size() < kReplays) return std::nullopt;
    return Timing{times[kReplays / 2], times.back() - times.front(), calls};
  }

 private:
  static constexpr int kCalls = 50;
  static constexpr size_t kReplays = 7;
  // Slow calls get a shorter graph. In one of this length, a replay's fixed cost is still lost.
  static constexpr float kGraphBudgetUs = 20000;
  // Well above what that cost adds to each call of the shortest graph.
  static constexpr float kRoughErrorUs = 100;

  cudaGraphExec_t capture(const std::function<void(int)>& issue, int calls) const {
    cudaGraph_t captured;
    cudaGraphExec_t graph;
    check(cudaStreamBeginCapture(job_.stream, cudaStreamCaptureModeThreadLocal));
    for (int call = 0; call < calls; ++call) issue(call);
    check(cudaStreamEndCapture(job_.stream, &captured));
    check(cudaGraphInstantiate(&graph, captured));
    check(cudaGraphDestroy(captured));
    return graph;
  }

  // In microseconds. The timed replay is queued behind another, so that launching it costs nothing.
  float replay(cudaGraphExec_t graph) {
    check(cudaGraphLaunch(graph, job_.stream));
    line_up<<<1, job_.ranks, 0, job_.stream>>>(flags_, job_.rank, ++round_);
    check(cudaGetLastError());
    check(cudaEventRecord(start_, job_.stream));
    check(cudaGraphLaunch(graph, job_.stream));
    check(cudaEventRecord(end_, job_.stream));
    job_.wait_for_stream();
    float ms;
    check(cudaEventElapsedTime(&ms, start_, end_));
    MPI_Allreduce(MPI_IN_PLACE, &ms, 1, MPI_FLOAT, MPI_MAX, MPI_COMM_WORLD);
    return ms * 1000;
  }

  const Job& job_;
  void** flags_;
  unsigned round_ = 0;
  cudaEvent_t start_, end_;
};
