// The operands of a MoE finalize, and the inputs that come of them. It follows data.cuh.
//
// Like an input, each is a pure function of (key, rank, index).

struct Routing {
  u32 hidden, top_k, expert_rows, has_shared;
};

template <class F>
struct ExpertData {
  const Task& task;
  Routing shape;

  SYMHEAP_DEVICE float expert_out(u32 rank, u64 i) const { return salted(3, i).value(rank); }
  SYMHEAP_DEVICE float shared_out(u32 rank, u64 i) const { return salted(4, i).value(rank); }

  // One choice in eight has no expert.
  SYMHEAP_DEVICE int row_of(u32 rank, u64 choice) const {
    const u64 hash = draw(rank, choice);
    return hash % 8 == 0 ? -1 : int(u32(hash >> 32) % shape.expert_rows);
  }

  // Below one, with all the bits of an f32.
  SYMHEAP_DEVICE float weight(u32 rank, u64 choice) const {
    return float(u32(draw(rank, choice)) >> 8) / (1 << 24);
  }

 private:
  SYMHEAP_DEVICE Column<F, kRandom> salted(u64 salt, u64 i) const {
    Task own = task;
    own.key ^= salt << 56;
    return {own, i};
  }
  SYMHEAP_DEVICE u64 draw(u32 rank, u64 choice) const {
    return mix(mix(~task.key + choice) + rank);
  }
};

// In place of a `Column`.
template <class F>
struct FinalizedColumn {
  using Type = F;

  ExpertData<F> data;
  u64 index;

  SYMHEAP_DEVICE u32 bits(u32 rank) const {
    const Routing shape = data.shape;
    float sum = 0;
    for (u32 k = 0; k < shape.top_k; ++k) {
      const u64 choice = index / shape.hidden * shape.top_k + k;
      const int row = data.row_of(rank, choice);
      if (row < 0) continue;
      sum += data.weight(rank, choice) *
             data.expert_out(rank, u64(row) * shape.hidden + index % shape.hidden);
    }
    return F::encode(shape.has_shared ? sum + data.shared_out(rank, index) : sum);
  }

  SYMHEAP_DEVICE float value(u32 rank) const { return F::decode(bits(rank)); }
};
