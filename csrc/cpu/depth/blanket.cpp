// Position-based cloth (Müller et al. 2007). It collides with the body's outline seen from above, not with the body
// itself, so that however fast a limb moves, the cloth cannot end up beneath it.
#include <algorithm>
#include <cmath>
#include <vector>

#include "cpu/depth/geometry.h"
#include "cpu/depth/render.h"

namespace fastpose {
namespace {

using namespace geometry;

constexpr float thickness = 0.015f, gravity = 9.81f;
constexpr float step_seconds = 1.0f / 180;
constexpr float drag = 9;          // per second: air, and the cloth rubbing on itself
constexpr float friction = 0.7f;   // the share of sliding that a contact takes away in one step
constexpr float homing = 0.5f;     // per second: the pull that keeps hours of tossing from stripping the bed

// How high the cloth must lie at each place, and how far whatever holds it there has just moved.
class Support {
 public:
  Support(const Cone* before, const Cone* cones, int count, float half_width) : cells_(side * side) {
    for (int row = 0; row < side; ++row)
      for (int column = 0; column < side; ++column)
        cells_[row * side + column] = {0, std::abs(place(column)) < half_width ? thickness : -1.0f, 0};
    for (int index = 0; index < count; ++index) {
      const Point axis = cones[index].end.centre - cones[index].start.centre;
      const int spheres = 1 + int(std::min(64.0f, std::sqrt(axis.dot(axis)) / 0.03f));
      for (int sphere = 0; sphere <= spheres; ++sphere)
        add(before[index].at(float(sphere) / spheres).centre, cones[index].at(float(sphere) / spheres));
    }
    for (int direction : {1, -1}) soften(direction);
  }

  // The height in y, and the movement in x and z.
  Point under(Point point) const {
    const float x = std::min(side - 1.001f, std::max(0.0f, point.x / cell + side / 2));
    const float z = std::min(side - 1.001f, std::max(0.0f, point.z / cell + side / 2));
    const Point* corner = &cells_[int(z) * side + int(x)];
    const auto blend = [](Point a, Point b, float share) { return a + (b - a) * share; };
    const float across = x - int(x);
    return blend(blend(corner[0], corner[1], across), blend(corner[side], corner[side + 1], across), z - int(z));
  }

 private:
  static constexpr int side = 128;
  static constexpr float cell = 0.02f, steepest = 2.5f;
  std::vector<Point> cells_;

  static float place(int index) { return (index - side / 2) * cell; }
  static int index(float place) { return int(std::min(side - 1.0f, std::max(0.0f, place / cell + side / 2))); }

  void add(Point was, Sphere sphere) {
    const Point centre = sphere.centre;
    const float radius = sphere.radius + thickness;
    for (int row = index(centre.z - radius); row <= index(centre.z + radius); ++row)
      for (int column = index(centre.x - radius); column <= index(centre.x + radius); ++column) {
        const float x = place(column) - centre.x, z = place(row) - centre.z, rise = radius * radius - x * x - z * z;
        if (rise < 0) continue;
        const float height = centre.y + std::sqrt(rise);
        Point& top = cells_[row * side + column];
        if (height > top.y) top = {centre.x - was.x, height, centre.z - was.z};
      }
  }

  // At a cliff, a point that slid a hair inwards would jump to the top; a slope lifts it gently.
  void soften(int direction) {
    const int first = direction > 0 ? 1 : side - 2;
    for (int row = first; row > 0 && row < side - 1; row += direction)
      for (int column = first; column > 0 && column < side - 1; column += direction) {
        Point* here = &cells_[row * side + column];
        const float straight = std::max(here[-direction].y, here[-direction * side].y);
        const float diagonal = std::max(here[-direction * side - 1].y, here[-direction * side + 1].y);
        here->y = std::max({here->y, straight - steepest * cell, diagonal - 1.4142f * steepest * cell});
      }
  }
};

// Moves each pair of points `down` rows and `right` columns apart towards their distance on the flat grid.
void relax(Point* points, int rows, int columns, int down, int right, float spacing, float stiffness) {
  const float rest = spacing * spacing * (down * down + right * right);
  const int offset = down * columns + right;
  const auto pull = [&](Point* point) {
    const Point thread = point[offset] - *point;
    // Half of (1 - rest length / length), to first order about the rest length and with no square root.
    const Point shift = thread * (stiffness * (0.5f - rest / (thread.dot(thread) + rest)));
    *point = *point + shift, point[offset] = point[offset] - shift;
  };
  // Successive pairs share no point, so that none waits for the one before.
  if (down == 0) {
    for (int column = 0; column + right < columns; ++column)
      for (int row = 0; row < rows; ++row) pull(points + row * columns + column);
  } else {
    for (int row = 0; row + down < rows; ++row)
      for (int column = std::max(0, -right); column < columns - std::max(0, right); ++column)
        pull(points + row * columns + column);
  }
}

}  // namespace

void step_blanket(std::uintptr_t state, int rows, int columns, std::uintptr_t before, std::uintptr_t cones, int count,
                  float half_width, float seconds) {
  const int size = rows * columns, steps = std::max(1, int(std::lround(seconds / step_seconds)));
  Point *points = reinterpret_cast<Point*>(state), *velocities = points + size;
  const Point* homes = velocities + size;
  const float spacing = homes[1].x - homes[0].x, dt = seconds / steps;
  const Support support(reinterpret_cast<const Cone*>(before), reinterpret_cast<const Cone*>(cones), count, half_width);
  std::vector<Point> starts(size);
  for (int step = 0; step < steps; ++step) {
    for (int i = 0; i < size; ++i) {
      starts[i] = points[i];
      points[i] = points[i] + (velocities[i] * (1 - drag * dt) + Point{0, -gravity * dt, 0}) * dt;
    }
    for (int sweep = 0; sweep < 2; ++sweep) {
      relax(points, rows, columns, 0, 1, spacing, 1);
      relax(points, rows, columns, 1, 0, spacing, 1);
      relax(points, rows, columns, 1, sweep ? 1 : -1, spacing, 0.6f);
      relax(points, rows, columns, sweep ? 2 : 0, sweep ? 0 : 2, spacing, 0.5f);  // resists bending
    }
    for (int i = 0; i < size; ++i) {
      Point& point = points[i];
      velocities[i] = (point - starts[i]) * (1 / dt);
      const Point ground = support.under(point);
      if (point.y < ground.y) {
        const Point carried = starts[i] + ground * (1.0f / steps);
        point = point + (carried - point) * friction;
        point.y = ground.y;
        velocities[i] = {};
      }
      const float pull = i < size - columns ? homing * dt : 1;  // the last row is tucked in
      point.x += (homes[i].x - point.x) * pull, point.z += (homes[i].z - point.z) * pull;
    }
  }
}

}  // namespace fastpose
