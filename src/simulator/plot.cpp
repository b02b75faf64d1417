#include "simulator/plot.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <iomanip>
#include <utility>
#include <vector>

#include "engine/contract.h"
#include "simulator/text.h"

namespace dtr::simulator {
namespace {

constexpr double kWidth = 960;
constexpr double kLeft = 72;
constexpr double kRight = kWidth - 24;
constexpr double kTop = 24;
constexpr double kBottomMargin = 46;

struct Tick {
  double value = 0;
  std::string label;
};

// At multiples of 1, 2 or 5 times a power of ten.
std::vector<Tick> ticks_of(const Axis& axis, double most) {
  const double least_step = (axis.max - axis.min) / most;
  const double power = std::pow(10, std::floor(std::log10(least_step)));
  double step = 10 * power;
  for (const double factor : {5, 2, 1}) {
    if (factor * power >= least_step) step = factor * power;
  }
  const int decimals = std::max(0, -static_cast<int>(std::floor(std::log10(step))));
  std::vector<Tick> ticks;
  const double first = std::ceil(axis.min / step - 1e-9);
  for (int i = 0; i <= most && (first + i) * step <= axis.max + step * 1e-9; ++i) {
    const double value = (first + i) * step;
    ticks.push_back({value, format_fixed(value, decimals) + axis.unit});
  }
  return ticks;
}

void write_line(std::ostream& out, Point from, Point to, std::string_view style) {
  out << "<path class='" << style << "' d='M" << from.x << ' ' << from.y << 'L' << to.x << ' '
      << to.y << "'/>";
}

void write_text(std::ostream& out, Point at, std::string_view style, std::string_view text) {
  out << "<text class='" << style << "' x='" << at.x << "' y='" << at.y << "'>" << html_text(text)
      << "</text>";
}

}  // namespace

Plot::Plot(Axis x, Axis y, double height) : x_(std::move(x)), y_(std::move(y)), height_(height) {
  DTR_REQUIRE(x_.max > x_.min && y_.max > y_.min);
  data_ << std::fixed << std::setprecision(1);
  overlay_.copyfmt(data_);
}

double Plot::to_x(double x) const {
  return std::lerp(kLeft, kRight, (x - x_.min) / (x_.max - x_.min));
}

double Plot::to_y(double y) const {
  return std::lerp(height_ - kBottomMargin, kTop, (y - y_.min) / (y_.max - y_.min));
}

void Plot::write_points(std::span<const Point> points) {
  for (const Point& point : points) data_ << to_x(point.x) << ',' << to_y(point.y) << ' ';
}

void Plot::line(std::span<const Point> points, std::string_view style) {
  data_ << "<polyline class='" << style << "' points='";
  write_points(points);
  data_ << "'/>\n";
}

void Plot::area(std::span<const Point> points, double floor, std::string_view style,
                std::string_view tooltip) {
  if (points.empty()) return;
  const auto base = std::to_array<Point>({{points.back().x, floor}, {points.front().x, floor}});
  data_ << "<polygon class='" << style << "' points='";
  write_points(points);
  write_points(base);
  data_ << "'><title>" << html_text(tooltip) << "</title></polygon>\n";
}

void Plot::dot(Point point, std::string_view style, std::string_view tooltip) {
  if (point.y > y_.max) return;
  overlay_ << "<circle class='" << style << "' r='3.5' cx='" << to_x(point.x) << "' cy='"
           << to_y(point.y) << "'><title>" << html_text(tooltip) << "</title></circle>\n";
}

void Plot::horizontal_rule(double y, std::string_view label) {
  if (y > y_.max) return;
  write_line(overlay_, {kLeft, to_y(y)}, {kRight, to_y(y)}, "rule");
  write_text(overlay_, {kRight, to_y(y) - 6}, "label end", label);
}

void Plot::vertical_rule(double x, std::string_view label) {
  constexpr double kLetterWidth = 7;
  const double at = to_x(x);
  if (at < free_label_x_) return;
  const std::string text = shorten(label, 24);
  const double width = kLetterWidth * static_cast<double>(text.size());
  const double left =
      std::clamp(at - width / 2, free_label_x_, std::max(free_label_x_, kWidth - width));
  write_line(overlay_, {at, kTop - 4}, {at, height_ - kBottomMargin}, "rule");
  write_text(overlay_, {left + width / 2, kTop - 9}, "label middle", text);
  free_label_x_ = left + width + kLetterWidth;
}

void Plot::write_axes(std::ostream& out) const {
  const double bottom = height_ - kBottomMargin;
  for (const Tick& tick : ticks_of(y_, 7)) {
    write_line(out, {kLeft, to_y(tick.value)}, {kRight, to_y(tick.value)}, "grid");
    write_text(out, {kLeft - 8, to_y(tick.value) + 4}, "end", tick.label);
  }
  for (const Tick& tick : ticks_of(x_, 12)) {
    write_line(out, {to_x(tick.value), bottom}, {to_x(tick.value), bottom + 4}, "axis");
    write_text(out, {to_x(tick.value), bottom + 18}, "middle", tick.label);
  }
  write_line(out, {kLeft, bottom}, {kRight, bottom}, "axis");
  write_text(out, {(kLeft + kRight) / 2, height_ - 6}, "middle", x_.title);
  out << "<g transform='rotate(-90)'>";
  write_text(out, {-(kTop + bottom) / 2, 14}, "middle", y_.title);
  out << "</g>\n";
}

std::string Plot::svg(std::string_view description) const {
  std::ostringstream out;
  out.copyfmt(data_);
  out << "<svg class='plot' role='img' aria-label='" << html_text(description) << "' viewBox='0 0 "
      << kWidth << ' ' << height_ << "'>\n";
  write_axes(out);
  // A nested svg clips what passes the top of the y axis.
  out << "<svg y='" << kTop << "' width='" << kWidth << "' height='" << height_ << "' viewBox='0 "
      << kTop << ' ' << kWidth << ' ' << height_ << "'>\n"
      << data_.str() << "</svg>\n"
      << overlay_.str() << "</svg>\n";
  return out.str();
}

}  // namespace dtr::simulator
