// The forward pass of one hidden unit of one batch entry, in the stages that a kernel interleaves with its
// matrix products. Unwanted values are dropped by selection, never by multiplication, since they may be NaN.
#pragma once

#include "cuda/recurrent/layer.h"

namespace fastpose::recurrent {

template <class Config>
struct ForwardParameters {
  using Cell = typename Config::Cell;
  RealOf<Config> bias[Cell::slots] = {}, peephole[3];

  FASTPOSE_MATH explicit ForwardParameters(const Unit<Config>& unit) {
    const auto& args = unit.args;
#pragma unroll
    for (int gate = 0; gate < Cell::gates; ++gate) {
      bias[gate] += unit.parameter(args.bias_ih, args.bias_ih_reverse, gate);
      bias[Cell::recurrent_slot(gate)] += unit.parameter(args.bias_hh, args.bias_hh_reverse, gate);
    }
    unit.load_peepholes(peephole);
  }
};

template <class Config>
struct Forward : Course<Config> {
  using Cell = typename Config::Cell;
  using T = typename Config::T;
  using Real = RealOf<Config>;
  using Course<Config>::entry;

  Real h, c;
  Real slot[Cell::slots], h_prev, c_prev, unprojected, c_out, y;

  FASTPOSE_MATH void load_initial(const Unit<Config>& unit) {
    const auto& args = unit.args;
    h = unit.load_state(args.initial_h, args.real_initial, entry, unit.outputs);
    c = Cell::has_cell ? unit.load_state(args.initial_c, args.real_initial, entry, unit.hidden) : 0;
  }

  struct Inputs {
    unsigned flag;
    Real projected[Cell::gates];
  };
  static constexpr int input_slots = 1 + Cell::gates;

  template <class Read>
  FASTPOSE_MATH Inputs inputs(const Unit<Config>& unit, Step step, Read read) const {
    Inputs in = {};
    if (!this->live(step)) return in;
    const T* row = unit.in_row(unit.projected, step.base + entry, unit.gate_width());
#pragma unroll
    for (int gate = 0; gate < Cell::gates; ++gate) in.projected[gate] = read(1 + gate, row + gate * unit.hidden);
    in.flag = this->read_flag(unit, step, read);
    return in;
  }

  FASTPOSE_MATH void prepare(const Unit<Config>& unit, const ForwardParameters<Config>& parameters, Step step,
                             const Inputs& in) {
    this->take_flag(unit, step, in.flag);
#pragma unroll
    for (int i = 0; i < Cell::slots; ++i) slot[i] = parameters.bias[i];
#pragma unroll
    for (int gate = 0; gate < Cell::gates; ++gate) slot[gate] += in.projected[gate];
  }

  // Applies the cell, given recurrent(gate), the product of weight_hh and the last h.
  template <class Recurrent>
  FASTPOSE_MATH void update(const Unit<Config>& unit, const ForwardParameters<Config>& parameters, Step step,
                            Recurrent recurrent) {
    const bool live = this->live(step), fresh = this->cut_before();
#pragma unroll
    for (int gate = 0; gate < Cell::gates; ++gate) {
      Real term = recurrent(gate);
      keep(term);
      slot[Cell::recurrent_slot(gate)] += fresh ? 0 : term;
    }
    h_prev = fresh || !live ? 0 : h;
    c_out = c_prev = fresh ? 0 : c;
    unprojected = Cell::forward(slot, h_prev, c_out, parameters.peephole);
    if (live) c = this->cut_after() ? 0 : c_out;
    else unprojected = c_out = 0;
  }

  // Takes the new h: `unprojected`, or its product with weight_hr.
  FASTPOSE_MATH void emit(const Unit<Config>& unit, Step step, Real output) {
    y = this->live(step) && unit.is(unit.has_output) ? output : 0;
    if (this->live(step)) h = this->cut_after() ? 0 : y;
  }

  FASTPOSE_MATH void record_cell(const Unit<Config>& unit, Step step) const {
    if (!this->has_row(unit, step)) return;
    if (Cell::has_cell && unit.is(unit.has_cells)) *unit.in_row(unit.cells, step.base + entry, unit.hidden) = T(c_out);
    if (!unit.is(unit.saves)) return;
    T* saved = unit.in_row(unit.saved, step.base + entry, unit.saved_width());
#pragma unroll
    for (int i = 0; i < Cell::slots; ++i) saved[i * unit.hidden] = T(slot[i]);
    if (Cell::has_cell) saved[unit.saved_c()] = T(c_prev);
    if (Config::projects) saved[unit.saved_unprojected()] = T(unprojected);
    if (unit.is(unit.has_output)) saved[unit.saved_h()] = T(h_prev);
  }

  FASTPOSE_MATH void record_output(const Unit<Config>& unit, Step step) const {
    if (this->has_row(unit, step) && unit.is(unit.has_output))
      *unit.in_row(unit.y, step.base + entry, unit.outputs) = T(y);
  }

  FASTPOSE_MATH void store_final(const Unit<Config>& unit) const {
    unit.store_state(reinterpret_cast<char*>(unit.args.final_h), false, entry, unit.outputs, h);
    if (Cell::has_cell) unit.store_state(reinterpret_cast<char*>(unit.args.final_c), false, entry, unit.hidden, c);
  }
};

}  // namespace fastpose::recurrent
