// One layer's tensors, and where a thread's hidden unit lies in them. The letters are those of scan.py.
#pragma once

#include "cuda/recurrent/activations.h"
#include "cuda/recurrent/arithmetic.h"
#include "cuda/recurrent/prefetch.h"
#include "math/cells.h"

namespace fastpose::recurrent {

// Any pointer whose tensor a call lacks, or does not want, is null.
template <class Config>
struct ScanArguments {
  using T = typename Config::T;
  using W = typename Config::W;
  using Real = RealOf<Config>;

  int hidden, outputs, directions, steps, batch;
  int first_state;  // this layer's place in the stack's states, (layers * D, batch, P or H)
  const long long *lengths, *offsets;
  const unsigned char* reset;
  // A row holds the cell's slots, an LSTM's previous c, a projected layer's h before the projection (each H
  // wide), and the previous h (P wide).
  T* saved;  // (rows, D, saved_width)
  const W *hh, *bias_ih, *bias_hh, *hr, *ch;
  const W *hh_reverse, *bias_ih_reverse, *bias_hh_reverse, *hr_reverse, *ch_reverse;
  int real_initial;  // whether the initial states, and their gradients, are Real rather than T
  char *initial_h, *initial_c;  // read by the forward pass; the backward pass writes their gradients
  T *final_h, *final_c;         // the other way round
  T *y, *cells;                 // (rows, D, P) and (rows, D, H); likewise
  T* projected;                 // (rows, D, G * H), the input's projection; the backward pass writes its gradient
  int tile_rows;                // batch entries per team, or per thread of a stepwise kernel

  // What else the weights' gradients are made from.
  T* drecurrent;        // (rows, D, G * H), if the cell keeps its two projections apart
  T* doutput;           // (rows, D, P), of a projected layer's h
  Real* partial_sums;   // (any, D, partial_width): of the biases' and peepholes' gradients
  unsigned char* dead;  // (rows,): whether the row lies past its length

  // Resident kernels whose teams meet in global memory.
  int first_team = 0;
  unsigned* counters;  // zeros, 32 per team
  char* exchange;      // 2 * Config::exchange_bytes per team of this launch

  // Stepwise kernels.
  int step = 0, second_half = 0;
  Real* carried;        // (2, D, batch, H): h and c, or their gradients
  T* operand;           // (D, batch, any): for the next matrix product
  const Real* product;  // (D, batch, any): from the last one
};

// Step t's rows start at `base`. Past either end, t as an unsigned number is beyond every length.
struct Step {
  int t, base;
};

template <class Config>
struct Unit {
  using Cell = typename Config::Cell;
  using T = typename Config::T;
  using Real = RealOf<Config>;

  // As bits of one register, each of these takes one instruction to test. A unit that `exists` lies below H, and
  // one that `has_output` below P. One that `fills` writes zeros past the lengths.
  enum Fact { exists = 1, has_output = 2, reverse = 4, packed = 8, fills = 16, resets = 32, saves = 64, has_y = 128,
              has_cells = 256, marks_dead = 512 };

  const ScanArguments<Config>& args;
  const int hidden, outputs;  // constants in the resident kernels
  const int direction, index;
  int facts;
  T *projected, *drecurrent, *saved, *y, *cells, *doutput;  // this unit's element of the first row

  FASTPOSE_MATH Unit(const ScanArguments<Config>& args, int hidden, int outputs, int direction, int index)
      : args(args), hidden(hidden), outputs(outputs), direction(direction), index(index) {
    facts = (index < hidden ? exists | (args.offsets ? 0 : fills) : 0) | (index < outputs ? has_output : 0) |
            (direction ? reverse : 0) | (args.offsets ? packed : 0) | (args.reset ? resets : 0) |
            (args.saved ? saves : 0) | (args.y && index < outputs ? has_y : 0) | (args.cells ? has_cells : 0) |
            (args.dead && index + direction == 0 ? marks_dead : 0);
    projected = own(args.projected, gate_width()), drecurrent = own(args.drecurrent, gate_width());
    saved = own(args.saved, saved_width()), y = own(args.y, outputs), doutput = own(args.doutput, outputs);
    cells = own(args.cells, hidden);
  }

  FASTPOSE_MATH void pin_addresses() {
    facts = pin(facts), projected = pin_global(projected), saved = pin_global(saved), y = pin_global(y);
    if (Cell::has_cell) cells = pin_global(cells);
    if (Config::backward && Cell::slots != Cell::gates) drecurrent = pin_global(drecurrent);
    if (Config::backward && Config::projects) doutput = pin_global(doutput);
  }

  FASTPOSE_MATH bool is(int any_of) const { return facts & any_of; }

  FASTPOSE_MATH int gate_width() const { return Cell::gates * hidden; }
  FASTPOSE_MATH int saved_c() const { return Cell::slots * hidden; }
  FASTPOSE_MATH int saved_unprojected() const { return saved_c() + Cell::has_cell * hidden; }
  FASTPOSE_MATH int saved_h() const { return saved_unprojected() + Config::projects * hidden; }
  FASTPOSE_MATH int saved_width() const { return saved_h() + outputs; }

  // This unit's element of the first row of a (rows, D, width) tensor, and from there, of any row.
  template <class Element>
  FASTPOSE_MATH Element* own(Element* tensor, int width) const {
    return tensor + (direction * width + index);
  }

  template <class Element>
  FASTPOSE_MATH Element* in_row(Element* first, int row, int width) const {
    const unsigned long long bytes = 1ULL * unsigned(row * args.directions) * unsigned(width * sizeof(Element));
    return reinterpret_cast<Element*>(reinterpret_cast<char*>(first) + bytes);
  }

  // Its offset in a (planes, batch, width) tensor, where this layer starts at plane `first`.
  FASTPOSE_MATH long long in_plane(int first, int entry, int width) const {
    return (static_cast<long long>(first + direction) * args.batch + entry) * width + index;
  }

  FASTPOSE_MATH Real load_state(const char* state, bool real, int entry, int width) const {
    if (!state || index >= width) return 0;
    const long long at = in_plane(args.first_state, entry, width);
    return real ? reinterpret_cast<const Real*>(state)[at] : Real(reinterpret_cast<const T*>(state)[at]);
  }

  FASTPOSE_MATH void store_state(char* state, bool real, int entry, int width, Real value) const {
    if (!state || index >= width) return;
    const long long at = in_plane(args.first_state, entry, width);
    if (real) reinterpret_cast<Real*>(state)[at] = value;
    else reinterpret_cast<T*>(state)[at] = T(value);
  }

  template <class W>
  FASTPOSE_MATH Real parameter(const W* forward, const W* backward, int gate) const {
    const W* values = direction ? backward : forward;
    return values && is(exists) ? Real(values[gate * hidden + index]) : 0;
  }

  FASTPOSE_MATH void load_peepholes(Real (&peephole)[3]) const {
#pragma unroll
    for (int i = 0; i < 3; ++i) peephole[i] = Cell::has_peepholes ? parameter(args.ch, args.ch_reverse, i) : 0;
  }

  FASTPOSE_MATH int length(int entry) const {
    return args.lengths ? int(min(max(args.lengths[entry], 0LL), static_cast<long long>(args.steps))) : args.steps;
  }

  // The i-th of the first `steps` steps, in the order in which this direction's pass visits them.
  FASTPOSE_MATH int time_of(int i, int steps, bool backward) const { return direction != backward ? steps - 1 - i : i; }

  // Offsets are below 2^31, so their low halves are enough.
  template <class Read>
  FASTPOSE_MATH Step step(int t, Read read) const {
    int base = unsigned(t) * args.batch;
    if (is(packed) && unsigned(t) < args.steps) base = read(0, reinterpret_cast<const int*>(args.offsets + t));
    return {t, base};
  }
};

// One batch entry's course through the steps, as both passes see it.
template <class Config>
struct Course {
  int entry, length;
  int cut;  // -1 before this step, 1 after it

  FASTPOSE_MATH void begin(const Unit<Config>& unit, int batch_entry) {
    entry = batch_entry, length = unit.is(unit.exists) ? unit.length(entry) : 0;
  }

  FASTPOSE_MATH bool live(Step step) const { return unsigned(step.t) < length; }

  // A padded batch has rows, to be filled with zeros, past its lengths.
  FASTPOSE_MATH bool has_row(const Unit<Config>& unit, Step step) const { return live(step) | unit.is(unit.fills); }

  template <class Read>
  FASTPOSE_MATH unsigned read_flag(const Unit<Config>& unit, Step step, Read read) const {
    return unit.is(unit.resets) ? read(0, unit.args.reset + (step.base + entry)) : 0;
  }

  // A flag separates its step from the one before in time. Forward in time, that drops the state that enters the
  // step; in reverse, the state that leaves it, unless that is the final one.
  FASTPOSE_MATH void take_flag(const Unit<Config>& unit, Step step, unsigned flag) {
    cut = !flag ? 0 : unit.is(unit.reverse) ? step.t > 0 : -1;
  }
  FASTPOSE_MATH bool cut_before() const { return cut < 0; }
  FASTPOSE_MATH bool cut_after() const { return cut > 0; }
};

}  // namespace fastpose::recurrent
