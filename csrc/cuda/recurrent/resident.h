// The persistent scan: every step of both directions in one launch, with the weights on chip throughout.
//
// A step alternates between two views of a block. As warps, it multiplies its slice of the weights with the tile's
// vectors. As single threads, it applies the cell: a thread keeps one hidden unit of up to Config::items batch rows.
// Global loads run a whole step ahead, and stores wait until the step's results are on their way to the team.
#pragma once

#include "cuda/recurrent/backward.h"
#include "cuda/recurrent/forward.h"
#include "cuda/recurrent/team.h"

namespace fastpose::recurrent {

template <class Config>
using RecurrentMatrix =
    ResidentMatrix<Config, typename Config::Recurrent, Config::Cell::gates, Config::hidden, Config::outputs>;

template <class Config>
using ProjectionMatrix = ResidentMatrix<Config, typename Config::Projection, 1, Config::outputs, Config::hidden>;

struct NoProduct {
  template <class... Arguments>
  FASTPOSE_MATH explicit NoProduct(const Arguments&...) {}
};

// A thread's batch rows, with the inputs of step `next` under way.
template <class Config, class Pass>
struct Items {
  using Group = Team<Config>;
  using Real = RealOf<Config>;
  static_assert(Pass::input_slots <= Config::input_slots);

  Unit<Config> unit;
  int count, steps, stride;
  Step now, next;
  Real* slots;  // one for the offset of the step after `next`, then the inputs
  unsigned parity = sizeof(typename Config::T) == 2 ? pin(threadIdx.x % 2) : 0;
  Pass passes[Config::items] = {};

  FASTPOSE_MATH explicit Items(const Group& team)
      : unit(team.args, Config::hidden, Config::outputs, team.direction, team.rank * Config::units + Group::column()) {
    unit.pin_addresses();
    const int first = team.tile * team.args.tile_rows, entry = pin(first + Group::lane());
    count = pin(Group::lane() < Group::lanes ? ceil_div(team.rows - Group::lane(), Group::lanes) : 0);
    // In a packed batch, the tile's first entry is its longest.
    steps = team.args.offsets ? max(unit.length(first), 1) : team.args.steps;
    stride = pin(unit.time_of(1, steps, Config::backward) - unit.time_of(0, steps, Config::backward));
    slots = pin_shared(shared_at<Real>(Config::slots_at) + threadIdx.x);
    next = unit.step(unit.time_of(0, steps, Config::backward), ReadNow{});
    unit.step(next.t + stride, ReadAhead<Config>{{slots}});
    each([&](Pass& pass, int item) {
      pass.begin(unit, entry + item * Group::lanes);
      pass.inputs(unit, next, ReadAhead<Config>{slots_of(item)});
    });
    commit_copies();
  }

  FASTPOSE_MATH Slots<Config> slots_of(int item) const {
    return {slots + Config::threads + item * Group::lanes * Config::units, parity};
  }

  template <class Stage>
  FASTPOSE_MATH void each(Stage stage) {
#pragma unroll
    for (int item = 0; item < Config::items; ++item) {
      if (item >= count) break;
      stage(passes[item], item);
    }
  }

  // Moves on a step, and calls stage(pass, item, inputs) with that step's inputs.
  template <class Stage>
  FASTPOSE_MATH void advance(Stage stage) {
    wait_for_copies<0>();
    now = next, next = unit.step(now.t + stride, ReadPrefetched<Config>{{slots}});
    each([&](Pass& pass, int item) {
      stage(pass, item, pass.inputs(unit, now, ReadPrefetched<Config>{slots_of(item)}));
      pass.inputs(unit, next, ReadAhead<Config>{slots_of(item)});
    });
    unit.step(next.t + stride, ReadAhead<Config>{{slots}});
    commit_copies();
  }
};

template <class Config>
__device__ void resident_forward(const ScanArguments<Config>& args) {
  using Pass = Forward<Config>;
  using Inputs = typename Pass::Inputs;
  Team<Config> team(args);
  Items<Config, Pass> items(team);
  const Unit<Config>& unit = items.unit;
  const ForwardParameters<Config> parameters(unit);
  items.each([&](Pass& pass, int) { pass.load_initial(unit); });
  Gather<Config, RecurrentMatrix<Config>> hh(team, team.direction ? args.hh_reverse : args.hh);
  Either<Config::projects, Gather<Config, ProjectionMatrix<Config>>, NoProduct> hr(
      team, team.direction ? args.hr_reverse : args.hr);

  items.advance([&](Pass& pass, int item, const Inputs& inputs) {
    hh.put(item, pass.h), pass.prepare(unit, parameters, items.now, inputs);
  });
  hh.send();

#pragma unroll 1
  for (int left = items.steps; left > 0; --left) {
    const Step step = items.now;
    hh.multiply();
    items.each([&](Pass& pass, int item) {
      pass.update(unit, parameters, step, [&](int gate) { return hh.result(item, gate); });
      if constexpr (Config::projects) hr.put(item, pass.unprojected);
      else pass.emit(unit, step, pass.unprojected), hh.put(item, pass.h);
    });
    if constexpr (Config::projects) {
      hr.send();
      items.each([&](Pass& pass, int) { pass.record_cell(unit, step); });
      hr.multiply();
      items.each([&](Pass& pass, int item) { pass.emit(unit, step, hr.result(item)), hh.put(item, pass.h); });
    }
    // After the last step nothing is sent, so no block is written to once it has exited.
    if (left > 1) hh.send();
    items.advance([&](Pass& pass, int, const Inputs& inputs) {
      if (!Config::projects) pass.record_cell(unit, step);
      pass.record_output(unit, step), pass.prepare(unit, parameters, items.now, inputs);
    });
  }
  items.each([&](Pass& pass, int) { pass.store_final(unit); });
  wait_for_copies<0>();
}

template <class Config>
__device__ void resident_backward(const ScanArguments<Config>& args) {
  using Pass = Backward<Config>;
  using Inputs = typename Pass::Inputs;
  Team<Config> team(args);
  Items<Config, Pass> items(team);
  const Unit<Config>& unit = items.unit;
  BackwardParameters<Config> parameters(unit);
  items.each([&](Pass& pass, int) { pass.load_final(unit); });
  Scatter<Config, RecurrentMatrix<Config>> hh(team, team.direction ? args.hh_reverse : args.hh);
  Either<Config::projects, Scatter<Config, ProjectionMatrix<Config>>, NoProduct> hr(
      team, team.direction ? args.hr_reverse : args.hr);

  const auto prepare = [&](Pass& pass, int, const Inputs& inputs) {
    pass.prepare(unit, items.now, inputs), pass.add_cotangents(inputs);
  };
  const auto update = [&](Pass& pass, int item, RealOf<Config> dunprojected) {
    pass.update(unit, parameters, items.now, dunprojected);
#pragma unroll
    for (int gate = 0; gate < Config::Cell::gates; ++gate) hh.put(item, pass.drecurrent(gate), gate);
  };
  items.advance(prepare);

#pragma unroll 1
  for (int i = 0; i < items.steps; ++i) {
    const Step step = items.now;
    items.each([&](Pass& pass, int item) {
      pass.absorb(unit, step, i ? hh.result(item) : 0);
      if constexpr (Config::projects) hr.put(item, pass.doutput);
      else update(pass, item, pass.doutput);
    });
    if constexpr (Config::projects) {
      hr.multiply_and_send();
      items.each([&](Pass& pass, int) { pass.record_output(unit, step); });
      hr.receive();
      items.each([&](Pass& pass, int item) { update(pass, item, hr.result(item)); });
    }
    hh.multiply_and_send();
    items.advance([&](Pass& pass, int item, const Inputs& inputs) {
      pass.record_cell(unit, step), prepare(pass, item, inputs);
    });
    hh.receive();
  }
  items.each([&](Pass& pass, int item) { pass.absorb(unit, items.now, hh.result(item)), pass.store_initial(unit); });
  const int lanes = min(team.lanes, args.tile_rows);
  if (team.lane() < lanes) parameters.store(unit, team.tile * lanes + team.lane(), false);
  wait_for_copies<0>();
}

}  // namespace fastpose::recurrent
