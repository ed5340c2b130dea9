// Each section's videos show one frame of one clip. They load and play only while they are on the screen.
for (const player of document.querySelectorAll(".player")) {
  const section = player.closest("section");
  const [toggle, back, on] = player.querySelectorAll("button");
  const slider = player.querySelector("input");
  const picker = player.querySelector("select");
  const counter = player.querySelector("output");
  const clip = () => player.querySelector("[data-clip]:not([hidden])");
  const videos = () => [...clip().querySelectorAll("video")];
  const fps = () => Number(clip().dataset.fps);
  const frames = (video) => Math.max(Math.round(video.duration * fps()) || 1, 1);
  const last = () => Math.max(0, ...videos().map((video) => frames(video) - 1));
  let playing = !matchMedia("(prefers-reduced-motion: reduce)").matches;
  let onScreen = false;
  let frame = 0;

  const name = () => {
    const mark = Number(clip().dataset.mark);
    slider.max = last();
    slider.value = frame;
    counter.value = `frame ${mark + frame} of ${mark + last()}`;
    toggle.textContent = playing ? "Pause" : "Play";
  };
  const go = (wanted) => {
    frame = Math.min(Math.max(wanted, 0), last());
    player.querySelectorAll("video").forEach((video) => video.pause());
    for (const video of onScreen ? videos() : []) {
      video.preload = "auto";
      // The middle of a frame, since its start may round to the frame before.
      const time = (Math.min(frame, frames(video) - 1) + 0.5) / fps();
      if (Math.abs(video.currentTime - time) > 1e-3) video.currentTime = time;
      if (playing) video.play().catch(() => {}); // a pause may interrupt it
    }
    name();
  };
  const stopAt = (wanted) => {
    playing = false;
    go(wanted);
  };
  const pick = () => {
    for (const part of section.querySelectorAll("[data-clip]")) part.hidden = part.dataset.clip != picker.selectedIndex;
    go(0);
  };
  const follow = () => {
    const lead = videos().find((video) => frames(video) - 1 === last());
    if (!playing || !onScreen || !lead?.duration) return;
    if (lead.ended) return go(0);
    frame = Math.min(Math.floor(lead.currentTime * fps()), last());
    for (const video of videos()) {
      const strays = Math.abs(video.currentTime - lead.currentTime) > Math.max(0.1, 1 / fps());
      if (strays && !video.seeking && lead.currentTime < video.duration) video.currentTime = lead.currentTime;
    }
    name();
  };

  toggle.onclick = () => {
    playing = !playing;
    go(frame);
  };
  back.onclick = () => stopAt(frame - 1);
  on.onclick = () => stopAt(frame + 1);
  slider.oninput = () => stopAt(Number(slider.value));
  picker.onchange = pick;
  addEventListener("pageshow", pick); // Back may have restored the picker
  player.addEventListener("loadedmetadata", () => go(frame), true);
  new IntersectionObserver((changes) => {
    onScreen = changes.at(-1).isIntersecting;
    go(frame);
  }).observe(player);
  setInterval(follow, 40);
}
