// Multiply, inverse transform, bias, log and sum, with no message leaving the cache.
#include <limits>

#include "cpu/spatial/pass.h"
#include "cpu/workspace.h"

namespace fastpose::spatial {
namespace {

// The operands of a side's members, as [member][source].
template <class T, class Stored>
void make_operands(const Pass<T, Stored>& pass, const Side& side, Vector<T>* operands) {
  const Index sources = pass.call.sources, tasks = side.size() * sources;
  const int threads = std::min<Index>(pass.call.threads, tasks);
  const Workspace scratch(threads * pass.scratch_size * vector_bytes);
  for_each_task(threads, tasks, [&](int thread, Index task) {
    pass.make_operand(scratch.as<Vector<T>>() + thread * pass.scratch_size, side.plane, side.members[task / sources],
                      task % sources, threads, operands + task * pass.operand_size(side.plane));
  });
}

template <class T, class Stored>
class Forward : Pass<T, Stored> {
  using Base = Pass<T, Stored>;
  using V = Vector<T>;
  using Base::call, Base::convolver, Base::height, Base::n, Base::settings, Base::strips, Base::width;

 public:
  Forward(const Pass<T, Stored>& pass, int method, const V* spectra, Stored* out)
      : Base(pass), method_(method), spectra_(spectra), out_(out) {}

  // Returns whether any result was left to the next method.
  bool run() {
    std::tie(kept_, tiled_) = this->sides(method_);
    if (kept_.size() > tiled_.size()) std::swap(kept_, tiled_);
    const Index kept_size = this->operand_size(kept_.plane), tiled_size = this->operand_size(tiled_.plane);
    const Workspace operands(is_frozen(kept_) ? 0 : kept_.size() * call.sources * kept_size * sizeof(V));
    if (!is_frozen(kept_)) make_operands(*this, kept_, operands.as<V>());

    // Tiles come in whole rounds of the threads. Only if threads outnumber them is the kept side split too.
    const Index widest = kept_.size() == 1 ? 1 : this->tile_for(tiled_size);
    const Index tiles = std::min(tiled_.size(), round_up(ceil_div(tiled_.size(), widest), call.threads));
    const Index parts = std::clamp<Index>(call.threads / tiles, 1, kept_.size());
    const Index tile = ceil_div(tiled_.size(), tiles), cells = tile * ceil_div(kept_.size(), parts);
    const Index share = this->scratch_size + tile * tiled_size + cells * (1 + 2 * strips * height);
    const int threads = std::min<Index>(call.threads, tiles * parts);
    const Workspace shares(threads * share * sizeof(V));
    for_each_task(threads, tiles * parts, [&](int thread, Index task) {
      V* scratch = shares.as<V>() + thread * share;
      V* slots = scratch + this->scratch_size;
      run_block(Span::part(kept_.size(), task % parts, parts), Span::part(tiled_.size(), task / parts, tiles),
                operands.as<V>(), scratch, slots, slots + tile * tiled_size);
    });
    return deferred_;
  }

 private:
  // One (sample, joint) under construction: a header in one vector, then the product of its messages so far.
  struct alignas(V) Cell {
    double error;
    bool live;
    Product<T>* product() { return reinterpret_cast<Product<T>*>(this + 1); }
  };
  static_assert(sizeof(Cell) == sizeof(V));

  bool is_frozen(const Side& side) const { return spectra_ && side.plane == Plane::prior; }

  const V* frozen(Index joint, Index source) const {
    return spectra_ + (joint * call.sources + source) * this->operand_size(Plane::prior);
  }

  void run_block(Span kept, Span tiled, const V* operands, V* scratch, V* slots, V* cells) {
    const Index kept_size = this->operand_size(kept_.plane), tiled_size = this->operand_size(tiled_.plane);
    const bool samples_kept = kept_.plane == Plane::map;
    for (Index source = 0; source < call.sources; ++source) {
      const V* tile[Base::widest_tile] = {};
      V* next_cell = cells;
      for (Index k = kept.begin; k < kept.end; ++k)
        for (Index t = tiled.begin; t < tiled.end; ++t, next_cell += 1 + 2 * strips * height) {
          const Index one = kept_.members[k], other = tiled_.members[t];
          const Index sample = samples_kept ? one : other, joint = samples_kept ? other : one;
          Cell& cell = *reinterpret_cast<Cell*>(next_cell);
          if (source == 0) cell = {0, this->method_of(sample, joint) == method_};
          if (!cell.live) continue;

          const V* a = is_frozen(kept_) ? frozen(one, source) : operands + (k * call.sources + source) * kept_size;
          const V*& b = tile[t - tiled.begin];
          if (is_frozen(tiled_)) b = frozen(other, source);
          if (!b) {
            V* slot = slots + (t - tiled.begin) * tiled_size;
            const Index step = t + 1 < tiled.end ? call.sources : 1 - (t - tiled.begin) * call.sources;
            this->make_operand(scratch, tiled_.plane, other, source, step, slot);
            b = slot;
          }
          add_message(scratch, samples_kept ? a : b, samples_kept ? b : a, sample, joint, source, cell);
        }
    }
  }

  void add_message(V* scratch, const V* map, const V* prior, Index sample, Index joint, Index source, Cell& cell) {
    const T bias = this->background(joint, source).first;
    const double norms = double(map[0][0]) * prior[0][0];
    Stored* out = out_ + (sample * call.joints + joint) * height * width;
    const auto defer = [&] {
      cell.live = false, deferred_ = true;
      ++this->method_of(sample, joint);
    };

    // No message exceeds the product of the norms, so below this nothing overflows, and no input was NaN.
    if (!(norms + bias < (sizeof(T) == 4 ? 1e25 : 1e290))) {
      if (sizeof(T) == 4) return defer();
      std::fill_n(out, height * width, std::numeric_limits<Stored>::quiet_NaN());
      cell.live = false;
      return;
    }
    const auto [least, peak] = multiply_in(scratch, map + 1, prior + 1, bias, source == 0, cell.product());
    if (convolver.spreads_error()) {
      const Accuracy& accuracy = settings.accuracy;
      const double scale = std::min(accuracy.norm_factor * norms, accuracy.peak_factor * peak);
      cell.error += std::numeric_limits<T>::epsilon() / 2 * scale / (std::max<T>(least, 0) + bias);
      if (!(cell.error <= accuracy.tolerance)) return defer();
    }
    if (source == call.sources - 1) take_log(cell.product(), out);
  }

  // Multiplies the product by message + bias. Returns the least value of the message, and its greatest magnitude.
  std::pair<T, T> multiply_in(V* scratch, const V* map, const V* prior, T bias, bool first, Product<T>* product) const {
    V *column = scratch, *work = scratch + this->column_size;
    const Index rows = height;
    const V floor = splat(bias), infinity = splat(std::numeric_limits<T>::infinity());
    V lows = infinity, highs = -infinity;
    convolver.convolve(work, map, prior);
    for (Index strip = 0; strip < strips; ++strip, product += rows) {
      convolver.read(work, Plane::message, strip, column);
      V low = lows, high = highs;
      for (Index row = 0; row < rows; ++row) {
        const V message = column[row], factor = maximum(floor, message + floor);
        low = minimum(low, message), high = maximum(high, message);
        product[row] = first ? Product<T>::of(factor) : product[row].times(factor);
      }
      const auto inside = this->first_lanes(this->lanes_in(strip, width));
      lows = inside ? low : lows, highs = inside ? high : highs;
    }
    T least = lows[0], peak = highs[0];
    for (int lane = 1; lane < n; ++lane) least = std::min(least, lows[lane]), peak = std::max(peak, highs[lane]);
    return {least, std::max(peak, -least)};
  }

  void take_log(const Product<T>* product, Stored* out) const {
    for (Index row = 0; row < height; ++row)
      for (Index strip = 0; strip < strips; ++strip)
        this->put(out + row * width + strip * n, product[strip * height + row].log(call.sources),
                  this->lanes_in(strip, width));
  }

  const int method_;
  const V* const spectra_;
  Stored* const out_;
  Side kept_, tiled_;
  std::atomic<bool> deferred_{false};
};

}  // namespace

Index Model::spectrum_bytes() const {
  Index vectors = 0;
  with_method(0, [&](const auto& convolver, auto stored) {
    vectors = Pass(settings_, convolver, Call{}, stored).operand_size(Plane::prior);
  });
  return vectors * vector_bytes;
}

void Model::transform_priors(const Call& call, Address spectra) const {
  advise_huge_pages(spectra, call.joints * call.sources * spectrum_bytes());
  const Side joints = Side::whole(Plane::prior, call.joints);
  with_method(0, [&](const auto& convolver, auto stored) {
    const Pass pass(settings_, convolver, call, stored);
    make_operands(pass, joints, reinterpret_cast<typename decltype(pass)::V*>(spectra));
  });
}

void Model::forward(const Call& call, Address spectra, Address out) const {
  std::memset(reinterpret_cast<void*>(call.methods), 0, call.batch * call.joints);
  advise_huge_pages(out, call.batch * call.joints * settings_.rows.size * settings_.columns.size * element_bytes());
  bool pending = true;
  for (int method = 0; pending; ++method)
    with_method(method, [&](const auto& convolver, auto stored) {
      const Pass pass(settings_, convolver, call, stored);
      const auto* priors = reinterpret_cast<const typename decltype(pass)::V*>(method == 0 ? spectra : 0);
      pending = Forward(pass, method, priors, reinterpret_cast<decltype(stored)*>(out)).run();
    });
}

}  // namespace fastpose::spatial
