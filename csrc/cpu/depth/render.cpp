#include "cpu/depth/render.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>
#include <vector>

#include "cpu/depth/geometry.h"

namespace fastpose {
namespace {

using namespace geometry;

constexpr float nothing = std::numeric_limits<float>::infinity();
constexpr float nearest = 0.05f;  // whatever comes closer to the camera's plane is not drawn

// The pixels [first, last) with centres between two coordinates.
struct Span {
  int first, last;

  Span(float low, float high, int pixels)
      : first(int(std::min(float(pixels), std::max(0.0f, std::ceil(low))))),
        last(int(std::min(float(pixels), std::max(0.0f, std::floor(high) + 1)))) {}
};

// Along one image axis, bounds the projections of the cubes around both end spheres.
Span shadow(const Cone& cone, float Point::*axis, float focal, float centre, int pixels) {
  float low = nothing, high = -nothing;
  for (const Sphere& end : {cone.start, cone.end})
    for (float side : {-end.radius, end.radius})
      for (float depth : {end.centre.z - end.radius, end.centre.z + end.radius}) {
        const float pixel = centre + focal * (end.centre.*axis + side) / std::max(depth, nearest);
        low = std::min(low, pixel), high = std::max(high, pixel);
      }
  return {low, high, pixels};
}

// The root (b - sqrt(b^2 - ac)) / a of a t^2 - 2 b t + c, at which a ray enters the surface.
float entry(float a, float b, float c) {
  const float discriminant = b * b - a * c;
  return discriminant < 0 ? nothing : (b - std::sqrt(discriminant)) / a;
}

// A ray's z is 1, so its parameter is the depth.
float hit(const Sphere& sphere, Point ray) {
  return entry(ray.dot(ray), ray.dot(sphere.centre), sphere.centre.dot(sphere.centre) - sphere.radius * sphere.radius);
}

// |t ray - centre(s)|^2 = radius(s)^2 is a quadratic in s; the flank is where it has a double root in [0, 1].
float hit_flank(const Cone& cone, Point ray) {
  const Point start = cone.start.centre, axis = cone.end.centre - start;
  const float radius = cone.start.radius, growth = cone.end.radius - radius;
  const float length = axis.dot(axis) - growth * growth;
  const float slope = ray.dot(axis), lead = radius * growth - start.dot(axis);
  const float depth = entry(length * ray.dot(ray) - slope * slope, length * ray.dot(start) + slope * lead,
                            length * (start.dot(start) - radius * radius) - lead * lead);
  const float along = slope * depth + lead;
  return along > 0 && along < length ? depth : nothing;
}

// Corners are column, row and inverse depth, which is linear in the picture.
void draw_triangle(float* depth, int height, int width, Point a, Point b, Point c) {
  const float area = (b.x - a.x) * (c.y - a.y) - (c.x - a.x) * (b.y - a.y);
  if (!(std::abs(area) > 1e-9f) || std::min({a.z, b.z, c.z}) <= 0) return;
  const Span columns(std::min({a.x, b.x, c.x}), std::max({a.x, b.x, c.x}), width);
  const Span rows(std::min({a.y, b.y, c.y}), std::max({a.y, b.y, c.y}), height);
  const float scale = 1 / area, seam = -1e-4f;
  for (int y = rows.first; y < rows.last; ++y)
    for (int x = columns.first; x < columns.last; ++x) {
      const float to_b = ((x - a.x) * (c.y - a.y) - (c.x - a.x) * (y - a.y)) * scale;
      const float to_c = ((b.x - a.x) * (y - a.y) - (x - a.x) * (b.y - a.y)) * scale;
      if (std::min({to_b, to_c, 1 - to_b - to_c}) < seam) continue;
      float& pixel = depth[std::size_t(y) * width + x];
      pixel = std::min(pixel, 1 / (a.z + to_b * (b.z - a.z) + to_c * (c.z - a.z)));
    }
}

// Random bits from a counter, so that pixels are independent of each other and the loop has no carried state.
std::uint32_t scramble(std::uint32_t bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6bu;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
  return bits ^ bits >> 16;
}

}  // namespace

void draw_cones(std::uintptr_t address, int height, int width, Intrinsics camera, std::uintptr_t cones, int count) {
  float* depth = reinterpret_cast<float*>(address);
  const auto [fx, fy, cx, cy] = camera;
  for (int index = 0; index < count; ++index) {
    const Cone cone = reinterpret_cast<const Cone*>(cones)[index];
    const Span columns = shadow(cone, &Point::x, fx, cx, width), rows = shadow(cone, &Point::y, fy, cy, height);
    for (int y = rows.first; y < rows.last; ++y)
      for (int x = columns.first; x < columns.last; ++x) {
        const Point ray{(x - cx) * (1 / fx), (y - cy) * (1 / fy), 1};
        const float seen = std::min({hit(cone.start, ray), hit(cone.end, ray), hit_flank(cone, ray)});
        float& pixel = depth[std::size_t(y) * width + x];
        if (seen > nearest && seen < pixel) pixel = seen;
      }
  }
}

void draw_sheet(std::uintptr_t address, int height, int width, Intrinsics camera, std::uintptr_t sheet, int rows,
                int columns) {
  const auto [fx, fy, cx, cy] = camera;
  const Point* points = reinterpret_cast<const Point*>(sheet);
  std::vector<Point> corners(points, points + std::size_t(rows) * columns);
  for (Point& p : corners) p = p.z > nearest ? Point{cx + fx * p.x / p.z, cy + fy * p.y / p.z, 1 / p.z} : Point{};
  float* depth = reinterpret_cast<float*>(address);
  for (int row = 0; row + 1 < rows; ++row)
    for (int column = 0; column + 1 < columns; ++column) {
      const Point* corner = &corners[std::size_t(row) * columns + column];
      draw_triangle(depth, height, width, corner[0], corner[1], corner[columns]);
      draw_triangle(depth, height, width, corner[1], corner[columns + 1], corner[columns]);
    }
}

void sense_depth(std::uintptr_t address, int height, int width, float noise, float edge_loss, std::uint32_t seed,
                 std::uintptr_t out_address) {
  const float* depth = reinterpret_cast<const float*>(address);
  for (int y = 0; y < height; ++y) {
    const float* row = depth + std::size_t(y) * width;
    const float* above = y > 0 ? row - width : row;
    const float* below = y + 1 < height ? row + width : row;
    std::uint16_t* out = reinterpret_cast<std::uint16_t*>(out_address) + std::size_t(y) * width;
    for (int x = 0; x < width; ++x) {
      const float z = row[x];
      out[x] = 0;
      if (z == nothing) continue;
      const std::uint32_t bits = scramble(seed + 0x9e3779b9u * (std::uint32_t(y) * width + x));
      // Three uniform bytes add up to a bell with mean 382.5 and deviation 128.
      const float bell = ((bits & 255) + (bits >> 8 & 255) + (bits >> 16 & 255) - 382.5f) / 128;
      const float behind = std::max({above[x], below[x], row[std::max(x - 1, 0)], row[std::min(x + 1, width - 1)]});
      const float millimetres = 1000 * (z + noise * z * z * bell) + 0.5f;
      const bool lost = (behind > 1.025f * z) & (bits >> 24 < 256 * edge_loss);
      if (!lost && millimetres > 0 && millimetres < 65535) out[x] = std::uint16_t(millimetres);
    }
  }
}

}  // namespace fastpose
