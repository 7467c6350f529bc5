// Convolution by summing taps. It is the fastest way for small kernels, and as no term of a message is negative,
// every pixel is accurate however faint.
#include <algorithm>

#include "cpu/spatial/convolver.h"

namespace fastpose::spatial {
namespace {

// A map operand is a row-major plane in a border of zeros, a prior operand is its taps in row-major order, and a
// map's gradient is [strip][row]. The scratch is the operands in use, then one more bordered plane.
template <class T>
class Direct final : public Convolver<T> {
  using V = Vector<T>;
  static constexpr int n = lanes<T>, block = 8;

  struct Operands {
    const V *map, *prior;
  };

 public:
  Direct(Axis rows, Axis columns)
      : rows_(rows),
        columns_(columns),
        strips_(ceil_div(columns.size, n)),
        pitch_(strips_ * n + 2 * round_up(columns.centre, n)),
        plane_size_((round_up(rows.size, block) + 2 * rows.centre) * pitch_ / n),
        origin_(rows.centre * pitch_ + round_up(columns.centre, n)) {}

  bool spreads_error() const override { return false; }
  Index operand_size(Plane plane) const override {
    return plane == Plane::map ? plane_size_ : ceil_div(rows_.taps * columns_.taps, n);
  }
  Index scratch_size() const override { return 1 + std::max(plane_size_, operand_size(Plane::prior)); }

  void write(V* scratch, Plane plane, Index strip, const V* column) const override {
    T* to = values(scratch + 1);
    if (plane == Plane::prior) {
      for (Index row = 0; row < rows_.taps; ++row)
        store(to + row * columns_.taps + strip * n, column[row], taps_in(strip));
      return;
    }
    if (strip == 0) std::memset(to, 0, plane_size_ * sizeof(V));
    to += origin_ + strip * n;
    for (Index row = 0, rows = rows_.size, pitch = pitch_; row < rows; ++row) store(to + row * pitch, column[row]);
  }

  void save(V* scratch, Plane plane, V* operand) const override {
    std::memcpy(operand, scratch + 1, operand_size(plane) * sizeof(V));
  }

  void convolve(V* scratch, const V* map, const V* prior) const override { keep(scratch, {map, prior}); }
  void restore(V* scratch, Plane, const V* gradient) const override { keep(scratch, {gradient, gradient}); }

  void read(V* scratch, Plane plane, Index strip, V* column) const override {
    Operands kept;
    std::memcpy(&kept, scratch, sizeof kept);
    if (plane == Plane::message) {
      filter<-1>(values(kept.map), values(kept.prior), strip, {column, true});
    } else if (plane == Plane::map) {
      std::copy_n(kept.map + strip * rows_.size, rows_.size, column);
    } else {
      for (Index row = 0; row < rows_.taps; ++row)
        column[row] = load(values(kept.prior) + row * columns_.taps + strip * n, taps_in(strip));
    }
  }

  void correlate(V* scratch, const V* map, const V* prior, Sum<V> dmap, Sum<V> dprior) const override {
    const T* dmessage = values(scratch + 1);
    for (Index strip = 0; dmap.data && strip < strips_; ++strip)
      filter<1>(dmessage, values(prior), strip, {dmap.data + strip * rows_.size, dmap.fresh});
    if (!dprior.data) return;
    T* dtap = values(dprior.data);
    for (Index dy = -rows_.centre; dy < rows_.taps - rows_.centre; ++dy)
      for (Index dx = -columns_.centre; dx < columns_.taps - columns_.centre; ++dx, ++dtap)
        *dtap = overlap(dmessage, values(map), dy, dx) + (dprior.fresh ? 0 : *dtap);
  }

 private:
  static T* values(V* vectors) { return reinterpret_cast<T*>(vectors); }
  static const T* values(const V* vectors) { return reinterpret_cast<const T*>(vectors); }
  static void keep(V* scratch, Operands operands) { std::memcpy(scratch, &operands, sizeof operands); }
  int taps_in(Index strip) const { return std::min<Index>(n, columns_.taps - strip * n); }

  // Adds `Rows` rows of taps to a block of rows. Each vector loaded serves all of them.
  template <int Sign, int Rows>
  FASTPOSE_MATH void add_taps(const T* centre, const T* taps, Index dy, V* sums) const {
    const T* top = centre + (Sign > 0 ? dy : -dy - (Rows - 1)) * pitch_ - Sign * columns_.centre;
    taps += (dy + rows_.centre) * columns_.taps;
    for (Index j = 0; j < columns_.taps; ++j, top += Sign) {
#pragma GCC unroll 16
      for (int y = 0; y < block + Rows - 1; ++y) {
        const V x = load(top + y * pitch_);
#pragma GCC unroll 4
        for (int i = 0; i < Rows; ++i)
          if (y >= i && y - i < block) sums[y - i] += x * taps[(Sign > 0 ? i : Rows - 1 - i) * columns_.taps + j];
      }
    }
  }

  // One strip of column[p] += sum over offsets d of taps[d] * plane[p + Sign * d].
  template <int Sign>
  void filter(const T* plane, const T* taps, Index strip, Sum<V> column) const {
    const Index height = rows_.size;
    for (Index top = 0; top < height; top += block) {
      const T* centre = plane + origin_ + top * pitch_ + strip * n;
      // Offsets beyond these meet only the border.
      Index dy = std::max(-rows_.centre, Sign > 0 ? 1 - top - block : top + 1 - height);
      const Index end = std::min(rows_.taps - rows_.centre, Sign > 0 ? height - top : top + block);
      V sums[block] = {};
      for (; dy + 3 <= end; dy += 3) add_taps<Sign, 3>(centre, taps, dy, sums);
      if (dy + 2 == end) add_taps<Sign, 2>(centre, taps, dy, sums);
      if (dy + 1 == end) add_taps<Sign, 1>(centre, taps, dy, sums);
#pragma GCC unroll 8
      for (int y = 0; y < block; ++y)
        if (top + y < height) column.data[top + y] = column.fresh ? sums[y] : column.data[top + y] + sums[y];
    }
  }

  // The sum over pixels p of a[p] * b[p - d].
  T overlap(const T* a, const T* b, Index dy, Index dx) const {
    const Index first = std::max<Index>(dy, 0) / block * block, end = rows_.size + std::min<Index>(dy, 0);
    V sums[block] = {};
    for (Index top = first; top < end; top += block)
      for (Index at = origin_ + top * pitch_, last = at + strips_ * n; at < last; at += n)
#pragma GCC unroll 8
        for (int y = 0; y < block; ++y) sums[y] += load(a + at + y * pitch_) * load(b + at + (y - dy) * pitch_ - dx);
#pragma GCC unroll 8
    for (int y = 1; y < block; ++y) sums[0] += sums[y];
    T total = 0;
    for (int lane = 0; lane < n; ++lane) total += sums[0][lane];
    return total;
  }

  Axis rows_, columns_;
  Index strips_, pitch_, plane_size_, origin_;
};

}  // namespace

template <class T>
std::unique_ptr<Convolver<T>> direct_convolver(Axis rows, Axis columns) {
  return std::make_unique<Direct<T>>(rows, columns);
}

template std::unique_ptr<Convolver<float>> direct_convolver(Axis, Axis);
template std::unique_ptr<Convolver<double>> direct_convolver(Axis, Axis);

}  // namespace fastpose::spatial
