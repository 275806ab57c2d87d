"use strict";
// Plots as SVG. Text goes in as text nodes, never as markup.

const GRADES = ["accurate", "convention", "imprecise", "wrong"];
const MARKS = [null, "m0-4l4 4l-4 4l-4-4z", "m0-4l4 7h-8z", "m-4-4l8 8m0-8l-8 8"];
const LOSSY_MARK = "m0 7l7-12h-14z";
const INKS = ["#0072b2", "#009e73", "#cc79a7", "#56b4e9", "#8c6d31", "#7b3fbf"];
const DASHES = ["none", "5 3", "7 2 2 2", "2 2"];
// A heat map's darkest shade is that of 10 to this power, in ULPs.
const DARKEST = 6;
// The workloads' axis starts at an error of 10 to this power.
const LEAST_SHARE = -8;
const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [400, 204, 62, 388, 26, 166];

function add(parent, tag, attributes = {}, text = "") {
  const drawn = tag === "svg" || parent instanceof SVGElement;
  const element = drawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

const number = (value) => ({ inf: Infinity, "-inf": -Infinity, nan: NaN })[value] ?? value;
const scale = (low, high, from, to) => (value) => from + ((value - low) / (high - low || 1)) * (to - from);
const stroke = (index) => ({ stroke: INKS[index % INKS.length], "stroke-dasharray": DASHES[index % DASHES.length] });

function brief(value, digits = 3) {
  const size = Math.abs(value), rounded = Number(value.toPrecision(digits));
  return size && (size < 1e-3 || size >= 1e4) ? rounded.toExponential().replace("+", "") : String(rounded);
}

function roundNumbers(low, high) {
  const rough = (high - low) / 5, power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  return [0, 1, 2, 3, 4, 5].map((n) => (Math.ceil(low / step) + n) * step).filter((value) => value <= high);
}

// Ticks are [position, label].
function frame(parent, caption, [xTitle, xTicks], [yTitle, yTicks]) {
  const svg = add(parent, "svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": caption });
  add(svg, "text", { x: LEFT, y: 14, class: "caption" }, caption);
  const title = { class: "axis", "text-anchor": "middle" };
  add(svg, "text", { ...title, x: (LEFT + RIGHT) / 2, y: BOTTOM + 30 }, xTitle);
  add(svg, "text", { ...title, transform: `translate(11 ${(TOP + BOTTOM) / 2}) rotate(-90)` }, yTitle);
  for (const [x, label] of xTicks) {
    add(svg, "path", { d: `M${x} ${TOP}V${BOTTOM}`, class: "rule" });
    add(svg, "text", { x, y: BOTTOM + 15, "text-anchor": "middle" }, label);
  }
  for (const [y, label] of yTicks) {
    add(svg, "path", { d: `M${LEFT} ${y}H${RIGHT}`, class: "rule" });
    add(svg, "text", { x: LEFT - 6, y: y + 3, "text-anchor": "end" }, label);
  }
  return svg;
}

// A null among the points breaks the line.
function line(svg, points, attributes) {
  const steps = points.map((point, at) => (!point ? "" : points[at - 1] ? `L${point}` : `M${point}h0`));
  add(svg, "path", { d: steps.join(""), fill: "none", "stroke-linecap": "round", ...attributes });
}

function mark(svg, point, rank, hint) {
  if (MARKS[rank]) add(add(svg, "path", { d: `M${point}${MARKS[rank]}`, class: `mark ${GRADES[rank]}` }), "title", {}, hint);
}

function ring(svg, [cx, cy], index) {
  add(svg, "circle", { cx, cy, r: 2 + 1.5 * Math.min(index, 3), fill: "transparent", stroke: stroke(index).stroke });
}

function drawKey(parent, drawn, backends) {
  const entry = (label) => {
    const span = add(parent, "span", { class: "key" }), svg = add(span, "svg", { viewBox: "0 0 30 14" });
    span.append(` ${label} `);
    return svg;
  };
  for (const backend of drawn) {
    const svg = entry(backends.get(backend).name);
    line(svg, [[0, 7], [30, 7]], stroke(backends.get(backend).index));
    ring(svg, [15, 7], backends.get(backend).index);
  }
  for (const rank of [1, 2, 3]) mark(entry(GRADES[rank]), [15, 7], rank, GRADES[rank]);
}

// The bins of the input: where each is drawn, their ticks, and a point's hint.
function binAxis({ exponents, steps }) {
  const zero = exponents.length + 1, x = scale(0, 2 * zero, LEFT, RIGHT), ticks = [[x(zero), "0"]];
  for (const exponent of [-8, 0, 7, 40]) {
    const offset = exponents.indexOf(exponent) + 1.5, size = brief(2 ** exponent, exponent === 7 ? 3 : 1);
    ticks.push([x(zero + offset), size], [x(zero - offset), `-${size}`]);
  }
  const sizes = [0, ...exponents.map((exponent) => 2 ** exponent), Infinity];
  const ulps = (level) => (level < 0 ? Infinity : 2 ** (level / steps) - 1);
  const hint = (backend, bin, level) => {
    const step = Math.abs(bin - zero), sign = Math.sign(bin - zero);
    const inputs = step ? `${brief(sign * sizes[step - 1])} to ${brief(sign * sizes[step])}` : "0";
    return `${backend} at ${inputs}: about ${brief(ulps(level), 2)} ULPs`;
  };
  return { x, ticks, ulps, hint };
}

function drawErrors(parent, caption, curves, data, backends) {
  const { x, ticks, ulps, hint } = binAxis(data);
  const largest = Math.max(...curves.flatMap((curve) => curve.errors.map(ulps)));
  const decades = Math.min(Math.max(2, Math.ceil(Math.log10(1 + largest))), 20);
  const height = scale(0, decades, BOTTOM, TOP), y = (error) => height(Math.min(Math.log10(1 + error), decades));
  const yTicks = [[BOTTOM, "0"]];
  for (let power = decades; power > 0; power -= Math.ceil(decades / 4)) {
    yTicks.push([y(10 ** power), (power === decades && largest > 10 ** power ? "≥" : "") + brief(10 ** power)]);
  }
  const svg = frame(parent, caption, ["input", ticks], ["error in ULPs", yTicks]);
  for (const { run: [backend], errors, ranks } of curves) {
    const points = errors.map((level, bin) => (ranks[bin] === " " ? null : [x(bin), y(ulps(level))]));
    line(svg, points, { ...stroke(backends.get(backend).index), "stroke-width": 1.5 });
    points.forEach((point, bin) => mark(svg, point, ranks[bin], hint(backends.get(backend).name, bin, errors[bin])));
  }
}

const shade = (ulps) => ({ fill: INKS[0], opacity: 0.1 + 0.7 * Math.min(Math.log10(1 + ulps) / DARKEST, 1) });

function drawColourScale(parent) {
  const svg = add(parent, "svg", { viewBox: "0 0 360 30", width: 360, class: "scale", role: "img", "aria-label": "Colour scale" });
  add(svg, "text", { x: 0, y: 11 }, "error in ULPs");
  for (let power = 0; power <= DARKEST; power++) {
    const x = 76 + 40 * power, ulps = power && 10 ** power;
    add(svg, "rect", { x, y: 0, width: 40, height: 14, ...shade(ulps) });
    add(svg, "text", { x: x + 20, y: 26, "text-anchor": "middle" }, (power === DARKEST ? "≥" : "") + brief(ulps));
  }
}

// A row for each quantity and regime, and in it a ring for each batch and a bar at the error that is allowed there.
function drawWorkloads(parent, dtype, results, backends) {
  const points = results.flatMap(({ run: [backend, , quantity], batches, allowedBias }) =>
    batches.map(([regime, shape, ...figures]) => {
      const [error, allowed, bias] = figures.map(number);
      const isLossy = error > allowed || Math.abs(bias) > allowedBias;
      return { ...backends.get(backend), label: `${quantity}, ${regime}`, shape, error, allowed, bias, isLossy };
    }),
  );
  const rows = [...grouped(points, ({ label }) => label)], step = 16, bottom = TOP + step * rows.length;
  const left = 14 + 5.6 * Math.max(...rows.map(([label]) => label.length)), right = left + 220;
  const place = scale(LEAST_SHARE, 0, left, right), percent = (share) => `${brief(100 * share, 2)}%`;
  const x = (share) => place(Math.max(LEAST_SHARE, Math.min(Math.log10(share), 0)));
  const svg = add(parent, "svg", { viewBox: `0 0 ${right + 22} ${bottom + 36}`, class: "workloads", role: "img", "aria-label": dtype });
  add(svg, "text", { x: left, y: 14, class: "caption" }, dtype);
  add(svg, "text", { x: (left + right) / 2, y: bottom + 30, class: "axis", "text-anchor": "middle" }, "error of the whole result");
  for (let power = LEAST_SHARE; power <= 0; power += 2) {
    add(svg, "path", { d: `M${place(power)} ${TOP}V${bottom}`, class: "rule" });
    const label = (power === LEAST_SHARE ? "≤" : power ? "" : "≥") + percent(10 ** power);
    add(svg, "text", { x: place(power), y: bottom + 15, "text-anchor": "middle" }, label);
  }
  rows.forEach(([label, own], row) => {
    const y = TOP + step * (row + 0.5);
    add(svg, "path", { d: `M${left} ${y}H${place(0)}`, class: "rule" });
    add(svg, "text", { x: left - 8, y: y + 3, "text-anchor": "end" }, label);
    for (const { name, index, shape, error, allowed, bias, isLossy } of own) {
      const dot = add(svg, "g", { class: "batch" });
      add(dot, "title", {}, `${name}, ${label}, ${shape}: ${percent(error)} off, ${percent(allowed)} allowed, bias ${percent(bias)}`);
      add(svg, "path", { d: `M${x(allowed)} ${y - 6}v12`, class: "allowed" });
      ring(dot, [x(error), y], index);
      if (isLossy) add(dot, "path", { d: `M${x(error)} ${y}${LOSSY_MARK}`, class: "mark lossy" });
    }
  });
}

function drawHeatMap(parent, { run: [backend, , quantity], against, rows }, data, backends) {
  const { name } = backends.get(backend);
  const { x, ticks, ulps, hint } = binAxis(data), { levels } = data;
  const beyond = (at) => (at + 1 < levels.length ? `${levels[at]} to ${levels[at + 1]}` : `> ${levels[at]}`);
  const labels = [`< ${levels[0]}`, ...levels.flatMap((level, at) => [String(level), beyond(at)])];
  const tried = rows.flatMap((row, at) => (row ? [{ ...row, label: labels[at] }] : []));
  const width = x(1) - x(0), height = (BOTTOM - TOP) / tried.length, y = (at) => BOTTOM - (at + 0.5) * height;
  const svg = frame(parent, `${quantity} on ${name}`, ["input", ticks], [against, tried.map(({ label }, at) => [y(at), label])]);
  svg.classList.add("heat");
  tried.forEach(({ errors, ranks, label }, at) => {
    const cells = errors.flatMap((level, bin) => (ranks[bin] === " " ? [] : [[bin, `${hint(name, bin, level)}, ${against} ${label}`]]));
    for (const [bin, text] of cells) {
      const box = { x: x(bin) - width / 2, y: y(at) - height / 2, width, height: height - 1, ...shade(ulps(errors[bin])) };
      add(add(svg, "rect", box), "title", {}, text);
    }
    for (const [bin, text] of cells) mark(svg, [x(bin), y(at)], ranks[bin], text);
  });
}

function drawCloseUp(parent, caption, curves, backends) {
  const observed = (near) => near.exact.map((exact, at) => number(near.differing[at] ?? exact));
  const inputs = curves.flatMap(({ near }) => near.inputs);
  const results = curves.flatMap(({ near }) => [...near.exact.map(number), ...observed(near)]).filter(Number.isFinite);
  const [left, right] = [Math.min(...inputs), Math.max(...inputs)];
  let [low, high] = results.length ? [Math.min(...results), Math.max(...results)] : [0, 0];
  if (low === high) [low, high] = [low - 1, high + 1];
  [low, high] = [low - (high - low) / 16, high + (high - low) / 16];
  const x = scale(left, right, LEFT, RIGHT), height = scale(low, high, BOTTOM, TOP);
  const y = (value) => (Number.isFinite(value) ? height(value) : value < 0 ? BOTTOM : TOP);
  const ticks = (from, to, place) => roundNumbers(from, to).map((value) => [place(value), brief(value, 6)]);
  const svg = frame(parent, caption, [curves[0].near.axis, ticks(left, right, x)], [caption, ticks(low, high, y)]);
  for (const { near } of curves) {
    const settled = (exact, at) => Number.isFinite(exact) && GRADES[near.ranks[at]] !== "convention";
    line(svg, near.exact.map((exact, at) => (settled(exact, at) ? [x(near.inputs[at]), y(exact)] : null)), { class: "exact" });
  }
  for (const { run: [backend], near } of curves) {
    observed(near).forEach((value, at) => {
      const point = [x(near.inputs[at]), y(value)];
      ring(svg, point, backends.get(backend).index);
      mark(svg, point, near.ranks[at], `${backends.get(backend).name} at ${near.inputs[at]}: ${value}, exact ${near.exact[at]}`);
    });
  }
}

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) groups.set(keyOf(item), [...(groups.get(keyOf(item)) ?? []), item]);
  return groups;
}

function drawPlots(parent, curves, workloads, data, backends) {
  parent.replaceChildren();
  if (!curves.length && !workloads.length) return;
  const section = (title, explanation) => {
    add(parent, "h3", {}, title);
    add(parent, "p", { class: "aside" }, explanation);
  };
  const panels = () => add(parent, "div", { class: "panels" });
  drawKey(add(parent, "p"), new Set([...curves, ...workloads].map(({ run }) => run[0])), backends);
  if (workloads.length) {
    section(
      "Error on training batches against what the dtype allows",
      "Each ring is one batch, and the bar is its limit. A triangle marks a batch that is past it, or whose results lean one way.",
    );
    const row = panels();
    for (const [dtype, own] of grouped(workloads, ({ run }) => run[1])) drawWorkloads(row, dtype, own, backends);
  }
  if (!curves.length) return;
  const close = curves.filter(({ near }) => near?.inputs.length);
  for (const [title, own] of grouped(close, ({ run, near }) => `Along ${near.axis} in ${run[1]}${near.held && `, at ${near.held}`}`)) {
    section(title, "The grey line is exact. NaN and infinite results lie on the edge.");
    const row = panels();
    for (const [quantity, each] of grouped(own, ({ run }) => run[2])) drawCloseUp(row, quantity, each, backends);
  }
  section(
    "Error in ULPs against the input",
    "The worst point in each range of inputs, over all other arguments. Points without a mark are accurate. " +
      "A row of logits is measured from its maximum, and a regression's input from its target.",
  );
  for (const [dtype, own] of grouped(curves, ({ run }) => run[1])) {
    const row = panels();
    for (const [quantity, each] of grouped(own, ({ run }) => run[2])) drawErrors(row, `${quantity}, ${dtype}`, each, data, backends);
  }
  const maps = curves.filter(({ rows }) => rows.some(Boolean));
  for (const [title, own] of grouped(maps, ({ run, against }) => `Error over the input and ${against}, in ${run[1]}`)) {
    section(title, "No point fell in a blank cell.");
    drawColourScale(parent);
    for (const each of grouped(own, ({ run }) => run[0]).values()) {
      const row = panels();
      for (const curve of each) drawHeatMap(row, curve, data, backends);
    }
  }
}
