// A library whose kernels the harness launches.
#pragma once

#include <memory>
#include <vector>

#include "call.cuh"

struct Peer {
  virtual ~Peer() = default;
  virtual const char* version() const = 0;
  // Those worth timing, the best for large messages first. None if it has no kernel for the shape.
  virtual std::vector<Setting> settings(const Shape& shape) const = 0;
  // Queues the call on the job's stream.
  virtual cudaError_t launch(const Call& call, const Setting& setting) const = 0;
};

// Each sets up a workspace for messages of up to `max_bytes`. Collective.
std::unique_ptr<Peer> open_flashinfer(const Job& job, size_t max_bytes);
std::unique_ptr<Peer> open_sglang(const Job& job, size_t max_bytes);

// A part of FlashInfer that is compiled by itself, and runs on the same workspace.
cudaError_t launch_flashinfer_moe(const Job& job, void** workspace, const Call& call);
