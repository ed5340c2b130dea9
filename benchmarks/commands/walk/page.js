"use strict";

const KEYS = {
  KeyW: "w", KeyA: "a", KeyS: "s", KeyD: "d",
  ArrowUp: "up", ArrowDown: "down", ArrowLeft: "left", ArrowRight: "right",
};
const OPPOSITE = { w: "s", s: "w", a: "d", d: "a", up: "down", down: "up", left: "right", right: "left" };
const COLOURS = ["#1a1a1a", "#d55e00", "#0072b2", "#009e73", "#cc79a7"]; // the truth's, then each model's
const TRAIL = 200;
const GONE = 410;

const element = (id) => document.getElementById(id);
const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
const held = new Set();
const tapped = new Set(); // pressed since the last step, so that a short tap counts
let walk = null;
let isStepping = false;

async function ask(path, body) {
  const response = await fetch(path, body && { method: "POST", body: JSON.stringify(body) });
  if (!response.ok) throw Object.assign(new Error(await response.text()), { status: response.status });
  return response.json();
}

function drawMap(moment) {
  const canvas = element("map");
  const pen = canvas.getContext("2d");
  const [low, high] = walk.walls;
  const scale = (canvas.width - 8) / Math.max(high[0] - low[0], high[1] - low[1]);
  const point = (x, z) => [4 + (x - low[0]) * scale, 4 + (high[1] - z) * scale];
  const box = ([from, to]) => [...point(from[0], to[1]), (to[0] - from[0]) * scale, (to[1] - from[1]) * scale];

  function line(points, colour, width) {
    Object.assign(pen, { strokeStyle: colour, lineWidth: width, lineJoin: "round", lineCap: "round" });
    pen.beginPath();
    for (const [x, z] of points) pen.lineTo(...point(x, z));
    pen.stroke();
  }

  function arrow([x, z, dx, dz], colour, metres, width) {
    const tip = [x + metres * dx, z + metres * dz];
    const barb = (side) => [tip[0] - 0.16 * dx + side * 0.09 * dz, tip[1] - 0.16 * dz - side * 0.09 * dx];
    line([[x, z], tip, barb(1), tip, barb(-1)], colour, width);
  }

  pen.clearRect(0, 0, canvas.width, canvas.height);
  Object.assign(pen, { strokeStyle: "#555", fillStyle: "#bbb", lineWidth: 3 });
  pen.strokeRect(...box(walk.walls));
  for (const crate of walk.crates) pen.fillRect(...box(crate));
  pen.setLineDash([6, 10]);
  pen.beginPath();
  pen.arc(...point(0, 0), walk.fence * scale, 0, 2 * Math.PI);
  pen.stroke();
  pen.setLineDash([]);
  line(walk.context, "#bbb", 4);
  line(walk.trail, COLOURS[0], 2);
  moment.inUse.forEach((frames, model) => frames.forEach((at) => arrow(at, COLOURS[model + 1], 0.7 + 0.25 * model, 3)));
  arrow(moment.at, COLOURS[0], 1.4, 7);
}

async function show(moment) {
  const picture = new Image();
  picture.src = moment.picture;
  await picture.decode();
  const canvases = element("panels").querySelectorAll("canvas");
  const width = picture.width / canvases.length;
  canvases.forEach((canvas, number) => {
    Object.assign(canvas, { width, height: picture.height });
    canvas.getContext("2d").drawImage(picture, -number * width, 0);
  });
  drawMap(moment);
  element("status").textContent = `Frame ${walk.frames}`;
}

async function enter(described) {
  walk = described;
  sessionStorage.setItem("walk", walk.name);
  const panels = ["The truth", ...walk.models].map((name, number) => {
    const panel = document.createElement("figure");
    const caption = Object.assign(document.createElement("figcaption"), { textContent: name });
    caption.style.borderColor = COLOURS[number];
    panel.append(document.createElement("canvas"), caption);
    return panel;
  });
  element("panels").replaceChildren(...panels);
  for (const file of ["video", "path", "start"]) element(file).href = `walks/${walk.name}/${file}`;
  await show(walk.moment);
}

async function begin(seed) {
  sessionStorage.setItem("room", seed);
  await enter(await ask("walks", { seed }));
}

const room = () => Number(sessionStorage.getItem("room"));

async function recover(error) {
  if (error.status !== GONE) {
    element("status").textContent = error.status ? error.message : "The server does not answer. Is walk still running?";
    return;
  }
  await begin(room());
  element("status").textContent = "That walk had ended, so this one starts again.";
}

async function play(moments) {
  for (const moment of moments) {
    walk.frames += 1;
    walk.trail = [...walk.trail.slice(1 - TRAIL), moment.at];
    await Promise.all([show(moment), pause(1000 / walk.fps)]);
  }
}

async function stepWhileHeld() {
  if (isStepping || !walk) return;
  isStepping = true;
  try {
    while (held.size || tapped.size) {
      const pressed = new Set([...held, ...tapped]);
      tapped.clear();
      const keys = [...pressed].filter((key) => !pressed.has(OPPOSITE[key])).join("+") || "wait";
      const name = walk.name;
      const moments = await ask(`walks/${name}/step`, { keys });
      if (walk.name === name) await play(moments);
    }
  } catch (error) {
    await recover(error);
  } finally {
    isStepping = false;
  }
}

function hold(key, isDown) {
  if (isDown) tapped.add(key);
  held[isDown ? "add" : "delete"](key);
  document.querySelector(`[data-key="${key}"]`).classList.toggle("held", isDown);
  stepWhileHeld();
}

addEventListener("keydown", (event) => {
  if (!KEYS[event.code] || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  if (!event.repeat) hold(KEYS[event.code], true);
});
addEventListener("keyup", (event) => KEYS[event.code] && hold(KEYS[event.code], false));
addEventListener("blur", () => [...held].forEach((key) => hold(key, false)));
for (const button of document.querySelectorAll("[data-key]")) {
  button.addEventListener("pointerdown", () => hold(button.dataset.key, true));
  for (const end of ["pointerup", "pointerleave", "pointercancel"]) {
    button.addEventListener(end, () => hold(button.dataset.key, false));
  }
  button.addEventListener("contextmenu", (event) => event.preventDefault());
}
element("another").addEventListener("click", () => begin(room() + 1).catch(recover));

const earlier = sessionStorage.getItem("walk");
(earlier ? ask(`walks/${earlier}`).then(enter) : begin(0)).catch(recover);
