#pragma once

#include <string_view>

namespace dtr::simulator {

// The classes c0 to c9, fixed, others, running and replay each set the colour --c.
inline constexpr int kColourCount = 10;

inline constexpr std::string_view kReportStyle = R"css(
:root { color-scheme: light dark; --page: #fff; --card: #f4f6f8; --ink: #1b2330; --soft: #5b6675;
  --line: #dfe3e8; --best: #dff2e3; --fixed: #8b95a3; --others: #c3cad3; --running: #e3e7ec }
@media (prefers-color-scheme: dark) {
  :root { --page: #14181e; --card: #1e242c; --ink: #e6eaf0; --soft: #9aa5b3; --line: #303843;
    --best: #1d3b27; --fixed: #77818f; --others: #525c69; --running: #39424e }
}
.c0 { --c: #2f6fce } .c1 { --c: #f0962b } .c2 { --c: #2ba57c } .c3 { --c: #9467d0 }
.c4 { --c: #55bde0 } .c5 { --c: #e27fb4 } .c6 { --c: #a4b537 } .c7 { --c: #a0714f }
.c8 { --c: #d9534f } .c9 { --c: #7f8a99 } .replay { --c: #d9453f }
.fixed { --c: var(--fixed) } .others { --c: var(--others) } .running { --c: var(--running) }
body { margin: 0 auto; max-width: 960px; padding: 32px 20px 56px; background: var(--page);
  color: var(--ink); font: 15px/1.5 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { margin: 0; font-size: 28px } h2 { margin: 44px 0 2px; font-size: 20px }
h3 { margin: 18px 0 0; font-size: 15px } p { margin: 2px 0 12px; color: var(--soft) }
.notice { padding: 8px 14px; border-left: 4px solid #f0962b; background: var(--card); color: inherit }
.tiles { display: grid; grid-template-columns: repeat(auto-fit, minmax(190px, 1fr)); gap: 12px;
  margin-top: 20px }
.tiles div { padding: 12px 16px; border-radius: 8px; background: var(--card); color: var(--soft);
  font-size: 13px }
.tiles b { display: block; color: var(--ink); font-size: 24px }
.plot { display: block; width: 100% }
text { fill: var(--soft); font-size: 12.5px } .middle { text-anchor: middle } .end { text-anchor: end }
.label { fill: var(--ink); stroke: var(--page); stroke-width: 3px; paint-order: stroke }
.grid { stroke: var(--line) } .axis { stroke: var(--soft) }
.rule { stroke: var(--ink); stroke-dasharray: 5 4 }
polyline { fill: none; stroke: var(--c); stroke-width: 1.5; stroke-linejoin: round }
polyline.chosen { stroke-width: 3.5 } polygon, circle { fill: var(--c) }
.legend { display: flex; flex-wrap: wrap; gap: 2px 18px; margin: 6px 0; font-size: 13px }
.key::before { content: ""; display: inline-block; width: 11px; height: 11px; margin-right: 6px;
  border-radius: 2px; background: var(--c); vertical-align: -1px }
.scroll { margin-top: 14px; overflow-x: auto }
table { width: 100%; border-collapse: collapse; font-size: 13.5px; font-variant-numeric: tabular-nums }
th, td { padding: 5px 8px; border-bottom: 1px solid var(--line); text-align: right; white-space: nowrap }
th { color: var(--soft); font-weight: 600 } th:first-child, td:first-child { text-align: left }
td.words, th.words { white-space: normal; text-align: left } summary { margin-top: 14px; cursor: pointer }
.best { background: var(--best) } .failed { color: var(--soft); font-style: italic }
.bar { width: 20% } .bar div { height: 11px; border-radius: 2px; background: var(--c) }
)css";

}  // namespace dtr::simulator
