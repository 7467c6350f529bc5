// The fused cell: one step of both directions per launch, between matrix products that the host queues. A layer
// with proj_size takes each step in two halves, before and after the product with weight_hr.
#pragma once

#include "cuda/recurrent/backward.h"
#include "cuda/recurrent/forward.h"

namespace fastpose::recurrent {

// A thread has one hidden unit of `tile_rows` batch entries, in direction blockIdx.y.
template <class Config>
struct Strip {
  using Real = RealOf<Config>;

  const long long thread = static_cast<long long>(blockIdx.x) * Config::threads + threadIdx.x;
  const int tile, first, last;
  const Unit<Config> unit;

  FASTPOSE_MATH explicit Strip(const ScanArguments<Config>& args)
      : tile(thread / args.hidden),
        first(tile * args.tile_rows),
        last(min(first + args.tile_rows, args.batch)),
        unit(args, args.hidden, args.outputs, blockIdx.y, thread % args.hidden) {}

  FASTPOSE_MATH Real& carried(int entry, bool cell) const {
    return unit.args.carried[unit.in_plane(cell * unit.args.directions, entry, unit.hidden)];
  }

  FASTPOSE_MATH void load_carried(int entry, Real& h, Real& c) const {
    h = carried(entry, false), c = Config::Cell::has_cell ? carried(entry, true) : 0;
  }

  FASTPOSE_MATH void store_carried(int entry, Real h, Real c) const {
    if (!unit.args.carried) return;
    carried(entry, false) = h;
    if (Config::Cell::has_cell) carried(entry, true) = c;
  }

  // Element `gate * H + index` of rows that are `width` wide.
  FASTPOSE_MATH Real product(int entry, int width, int gate = 0) const {
    if (!unit.args.product || unit.index >= width) return 0;
    return unit.args.product[unit.in_plane(0, entry, width) + gate * unit.hidden];
  }

  FASTPOSE_MATH void put(int entry, int width, Real value, int gate = 0) const {
    if (unit.args.operand && unit.index < width)
      unit.args.operand[unit.in_plane(0, entry, width) + gate * unit.hidden] = typename Config::T(value);
  }
};

// final_h is written at every step, and is the operand of the next product with weight_hh.
template <class Config>
__device__ void step_forward(const ScanArguments<Config>& args) {
  const Strip<Config> strip(args);
  const Unit<Config>& unit = strip.unit;
  const ForwardParameters<Config> parameters(unit);
  const Step step = unit.step(unit.time_of(args.step, args.steps, false), ReadNow{});
  for (int entry = strip.first; entry < strip.last; ++entry) {
    Forward<Config> pass = {};
    pass.begin(unit, entry);
    const auto inputs = pass.inputs(unit, step, ReadNow{});
    if (args.step == 0 && !args.second_half) pass.load_initial(unit);
    else strip.load_carried(entry, pass.h, pass.c);
    pass.prepare(unit, parameters, step, inputs);
    if (!args.second_half) {
      const int width = unit.gate_width();
      pass.update(unit, parameters, step, [&](int gate) { return strip.product(entry, width, gate); });
      pass.record_cell(unit, step);
    }
    if (Config::projects && !args.second_half) {
      strip.put(entry, unit.hidden, pass.unprojected);
    } else {
      pass.emit(unit, step, Config::projects ? strip.product(entry, unit.outputs) : pass.unprojected);
      pass.record_output(unit, step), pass.store_final(unit);
    }
    strip.store_carried(entry, pass.h, pass.c);
  }
}

// A launch with `step == steps` only adds the last product to the initial h's gradient.
template <class Config>
__device__ void step_backward(const ScanArguments<Config>& args) {
  const Strip<Config> strip(args);
  const Unit<Config>& unit = strip.unit;
  BackwardParameters<Config> parameters(unit);
  const Step step = unit.step(unit.time_of(args.step, args.steps, true), ReadNow{});
  const bool updates = args.step < args.steps && (args.second_half || !Config::projects);
  for (int entry = strip.first; entry < strip.last; ++entry) {
    Backward<Config> pass = {};
    pass.begin(unit, entry);
    const auto inputs = pass.inputs(unit, step, ReadNow{});
    if (args.step == 0 && !args.second_half) pass.load_final(unit);
    else strip.load_carried(entry, pass.dh, pass.dc);
    pass.prepare(unit, step, inputs);
    if (!args.second_half) pass.add_cotangents(inputs), pass.absorb(unit, step, strip.product(entry, unit.outputs));
    if (updates) {
      pass.update(unit, parameters, step, Config::projects ? strip.product(entry, unit.hidden) : pass.doutput);
      pass.record_cell(unit, step);
#pragma unroll
      for (int gate = 0; gate < Config::Cell::gates; ++gate)
        strip.put(entry, unit.gate_width(), pass.drecurrent(gate), gate);
    } else if (args.step < args.steps) {
      pass.record_output(unit, step), strip.put(entry, unit.outputs, pass.doutput);
    }
    strip.store_carried(entry, pass.dh, pass.dc);
    pass.store_initial(unit);
  }
  if (updates && strip.first < strip.last) parameters.store(unit, strip.tile, args.step > 0);
}

}  // namespace fastpose::recurrent
