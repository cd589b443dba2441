// Attention within each segment of packed rows: no padding and no mask tensor.
#pragma once

#include "spans/attention_cpu.h"
#include "spans/attention_gpu.h"
#include "spans/attention_tiled.h"

namespace treeproj {

template <class Stored>
struct Attention : AttentionTerms<Stored> {
  static constexpr const char* kName = sizeof(Stored) == 4 ? "attention" : "attention_bf16";
  static constexpr int kCpuScratchCopies = 4;  // a row of scores for each query in a block

  Index grain() const {
    const Index work = this->longest * this->longest * this->channels();
    return this->segments.shape[0] >= 8 ? this->heads() : 1 + 16384 / (1 + work);
  }
  TP_INLINE Index pitch() const { return this->longest + kMaxPack; }
  Index scratch_bytes() const { return sizeof(float) * pitch(); }

  void check_for_gpu() const {
    require(this->channels() <= 512, "a head has at most 512 channels on a GPU");
    require(bool(this->out), "gives weights on the CPU only");
  }

  template <class Team>
  TP_BODY void run(Team& team, Index item) const {
    const Segment segment = Segment::at(this->segments, item / this->heads());
    const Index head = item % this->heads(), key_head = this->key_head_of(head);
    if constexpr (Team::kGpu) {
      using Body = GpuAttention<Stored, Team>;
      int sharing = 1;
      while (sharing * Body::kChannels < this->channels()) sharing *= 2;
      const Body body{*this, team, segment, head, key_head, sharing};
      const bool whole = sharing * Body::kChannels == this->channels() &&
                         is_aligned(this->query, Body::kWide) &&
                         is_aligned(this->key, Body::kWide) &&
                         is_aligned(this->value, Body::kWide) && is_aligned(this->out, Body::kWide);
      whole ? body.template attend<true>() : body.template attend<false>();
    } else if (TiledAttention<Stored, Team>::suits(*this, segment)) {
      TiledAttention<Stored, Team>::run(*this, team, segment, head);
    } else {
      const CpuAttention<Stored, Team> body{*this, team, segment, head, key_head, pitch()};
      body.template attend<kCpuScratchCopies>(0);
    }
  }
};

}  // namespace treeproj
