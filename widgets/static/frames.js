// Plays the frames of a picture. An element with `data-frame` is hidden before its frame and gray after it.

const FRAME_MILLISECONDS = 320;

function render({ model, el }) {
  el.innerHTML = `<div class="wb wb-frames tex2jax_ignore mathjax_ignore"><div></div>
    <div class="wb-frame-controls"><button></button><input type="range" aria-label="Step"><output></output></div></div>`;
  const [stage, controls] = el.firstChild.children;
  const [button, slider, caption] = controls.children;
  let timer = null;

  function showFrame(index) {
    slider.value = index;
    caption.textContent = model.get("captions")[index] ?? "";
    for (const element of stage.querySelectorAll("[data-frame]")) {
      element.classList.toggle("wb-past", Number(element.dataset.frame) < index);
      element.classList.toggle("wb-future", Number(element.dataset.frame) > index);
    }
  }

  function setPlaying(isPlaying) {
    clearInterval(timer);
    const advance = () => showFrame((slider.valueAsNumber + 1) % (model.get("captions").length || 1));
    timer = isPlaying ? setInterval(advance, FRAME_MILLISECONDS) : null;
    button.textContent = isPlaying ? "Pause" : "Play";
  }

  function updateContent() {
    stage.innerHTML = model.get("content");
    controls.hidden = !model.get("captions").length;
    slider.max = Math.max(model.get("captions").length - 1, 0);
    showFrame(0);
  }

  button.onclick = () => setPlaying(timer === null);
  slider.oninput = () => {
    setPlaying(false);
    showFrame(slider.valueAsNumber);
  };
  model.on("change:content", updateContent);
  model.on("change:captions", updateContent);
  updateContent();
  setPlaying(!matchMedia("(prefers-reduced-motion: reduce)").matches);
  return () => clearInterval(timer);
}

export default { render };
