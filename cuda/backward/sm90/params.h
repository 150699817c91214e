// What the host passes to the Hopper kernels of the backward pass.
#pragma once

#include <cuda.h>

#include "backward/params.h"

namespace sdpa {

// How a backward pass is cut into work tiles. A work tile is one KV tile of one unit for each block
// of a cluster, and a unit is one split of one KV head of one sequence. With packed keys, a unit
// spans all the sequences.
struct BackwardSchedule {
  uint32_t* tile_counter;  // counts the draws of work tiles
  uint32_t* turns;         // for each query tile of each head, the halves of dQ added so far
  uint32_t* arrivals;      // for each warp of each KV tile, the splits that have finished
  float* grad_q_sums;      // the unfinished dQ of each query tile, in fragment order
  float* partials;         // each split's dK and dV, in fragment order
  int32_t work_tiles;
  int32_t unit_tiles;  // the work tiles of each unit
  int32_t units;
  int32_t section_units;   // a section is the units that run side by side
  int32_t sections;        // the last section also takes the units that are left over
  int32_t splits;          // work tiles that share the steps of one KV tile
  int32_t partners;        // of each block: 0 or 1
  int32_t rotates;         // a unit's work tiles start at different query tiles; see Rotation
  int32_t converts_later;  // no turn is the last, and kConvertLaunch writes dQ
  int32_t query_tiles;     // of all heads
};

// A call launches its kernel up to three times, for these.
constexpr int32_t kMainLaunch = 0;
constexpr int32_t kConvertLaunch = 1;
constexpr int32_t kValuesLaunch = 2;  // dV, where the registers cannot hold it beside dK

// The kernel's argument. The tensor maps are [batch, head, row, column].
struct HopperBackwardCall {
  CUtensorMap q;
  CUtensorMap k;
  CUtensorMap v;
  CUtensorMap grad_out;
  Params params;
  Backward backward;
  BackwardSchedule schedule;
  float scale_over_cap;
  int32_t launch;
};

}  // namespace sdpa
