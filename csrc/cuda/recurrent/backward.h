// The backward pass of one hidden unit of one batch entry, in stages like those of forward.h.
#pragma once

#include "cuda/recurrent/layer.h"

namespace fastpose::recurrent {

// The peepholes, and one thread's share of the gradients of the biases and peepholes.
template <class Config>
struct BackwardParameters {
  using Cell = typename Config::Cell;
  using Real = RealOf<Config>;
  static constexpr bool separate_projections = Cell::slots != Cell::gates;

  Real peephole[3], dpeephole[3] = {}, dslot[Cell::slots] = {};

  FASTPOSE_MATH explicit BackwardParameters(const Unit<Config>& unit) { unit.load_peepholes(peephole); }

  // A row of partial_sums holds bias_ih's, then bias_hh's if those differ, then the peepholes'.
  FASTPOSE_MATH void store(const Unit<Config>& unit, int row, bool accumulate) const {
    if (!unit.args.partial_sums || !unit.is(unit.exists)) return;
    constexpr int biases = Cell::gates * (1 + separate_projections), count = biases + 3 * Cell::has_peepholes;
    Real* sums = unit.in_row(unit.own(unit.args.partial_sums, count * unit.hidden), row, count * unit.hidden);
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const Real sum = i < biases ? dslot[i < Cell::gates ? i : Cell::recurrent_slot(i - Cell::gates)]
                                  : dpeephole[i - biases];
      sums[i * unit.hidden] = accumulate ? sums[i * unit.hidden] + sum : sum;
    }
  }
};

template <class Config>
struct Backward : Course<Config> {
  using Cell = typename Config::Cell;
  using T = typename Config::T;
  using Real = RealOf<Config>;
  using Course<Config>::entry;

  Real dh, dc;
  // No cell reads both its previous h and its previous c.
  Real slot[Cell::slots], previous_state, doutput;
  static_assert(!(Cell::has_cell && Cell::reads_h));

  FASTPOSE_MATH void load_final(const Unit<Config>& unit) {
    dh = unit.load_state(reinterpret_cast<const char*>(unit.args.final_h), false, entry, unit.outputs);
    dc = Cell::has_cell ? unit.load_state(reinterpret_cast<const char*>(unit.args.final_c), false, entry, unit.hidden)
                        : 0;
  }

  struct Inputs {
    unsigned flag;
    Real dy, dcell, previous_state, activation[Cell::slots];
  };
  static constexpr int input_slots = 4 + Cell::slots;

  template <class Read>
  FASTPOSE_MATH Inputs inputs(const Unit<Config>& unit, Step step, Read read) const {
    Inputs in = {};
    if (!this->live(step)) return in;
    const int row = step.base + entry;
    const T* saved = unit.in_row(unit.saved, row, unit.saved_width());
#pragma unroll
    for (int i = 0; i < Cell::slots; ++i) in.activation[i] = read(4 + i, saved + i * unit.hidden);
    if (Cell::has_cell || Cell::reads_h)
      in.previous_state = read(3, saved + (Cell::has_cell ? unit.saved_c() : unit.saved_h()));
    if (unit.is(unit.has_y)) in.dy = read(1, unit.in_row(unit.y, row, unit.outputs));
    if (unit.is(unit.has_cells | unit.resets)) {
      if (Cell::has_cell && unit.is(unit.has_cells)) in.dcell = read(2, unit.in_row(unit.cells, row, unit.hidden));
      in.flag = this->read_flag(unit, step, read);
    }
    return in;
  }

  FASTPOSE_MATH void prepare(const Unit<Config>& unit, Step step, const Inputs& in) {
    this->take_flag(unit, step, in.flag);
#pragma unroll
    for (int i = 0; i < Cell::slots; ++i) slot[i] = in.activation[i];
    previous_state = in.previous_state;
  }

  FASTPOSE_MATH void add_cotangents(const Inputs& in) {
    if (this->cut_after()) dh = dc = 0;
    dh += in.dy, dc += in.dcell;
  }

  // Adds what the step visited before this one sends back through weight_hh.
  FASTPOSE_MATH void absorb(const Unit<Config>& unit, Step step, Real product) {
    keep(product);
    dh += unit.is(unit.has_output) && !this->cut_after() ? product : 0;
    doutput = this->live(step) ? dh : 0;
  }

  // Turns the slots into their gradients, given `doutput` or its product with weight_hr.
  FASTPOSE_MATH void update(const Unit<Config>& unit, BackwardParameters<Config>& parameters, Step step,
                            Real dunprojected) {
    if (this->live(step)) {
      dh = Cell::backward(slot, previous_state, previous_state, dunprojected, dc, parameters.peephole,
                          parameters.dpeephole);
      if (this->cut_before()) dh = dc = 0;
    } else {
#pragma unroll
      for (int i = 0; i < Cell::slots; ++i) slot[i] = 0;
    }
#pragma unroll
    for (int i = 0; i < Cell::slots; ++i) parameters.dslot[i] += slot[i];
  }

  // What goes back through weight_hh.
  FASTPOSE_MATH Real drecurrent(int gate) const {
    return this->cut_before() ? 0 : slot[Cell::recurrent_slot(gate)];
  }

  FASTPOSE_MATH void record_cell(const Unit<Config>& unit, Step step) const {
    if (!this->has_row(unit, step)) return;
    const auto& args = unit.args;
    const int row = step.base + entry, width = unit.gate_width();
    T* dprojected = unit.in_row(unit.projected, row, width);
#pragma unroll
    for (int gate = 0; gate < Cell::gates; ++gate) dprojected[gate * unit.hidden] = T(slot[gate]);
    if (BackwardParameters<Config>::separate_projections) {
#pragma unroll
      for (int gate = 0; gate < Cell::gates; ++gate)
        unit.in_row(unit.drecurrent, row, width)[gate * unit.hidden] = T(slot[Cell::recurrent_slot(gate)]);
    }
    if (unit.is(unit.marks_dead)) args.dead[row] = !this->live(step);
  }

  FASTPOSE_MATH void record_output(const Unit<Config>& unit, Step step) const {
    if (Config::projects && this->has_row(unit, step) && unit.is(unit.has_output))
      *unit.in_row(unit.doutput, step.base + entry, unit.outputs) = T(doutput);
  }

  FASTPOSE_MATH void store_initial(const Unit<Config>& unit) const {
    const auto& args = unit.args;
    unit.store_state(args.initial_h, args.real_initial, entry, unit.outputs, dh);
    if (Cell::has_cell) unit.store_state(args.initial_c, args.real_initial, entry, unit.hidden, dc);
  }
};

}  // namespace fastpose::recurrent
