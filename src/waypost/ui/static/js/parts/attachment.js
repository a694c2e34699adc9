// A file in a value: an image is shown, and any file can be downloaded. None is ever opened as a page.

import { getFile } from "../lib/api.js";
import { h, useEffect, useRef, useState } from "../lib/dom.js";
import { isObject, member } from "../lib/json.js";

// Not SVG: opened in a tab of its own, it would run its scripts as this page.
const PICTURES = ["image/png", "image/jpeg", "image/gif", "image/webp", "image/avif"];
const LARGEST_PREVIEW = 20_000_000;

export const isAttachment = (value) =>
  isObject(value) &&
  Object.keys(value).length === 4 &&
  ["$attachment", "media_type"].every((key) => typeof member(value, key) === "string") &&
  /^[0-9a-f]{64}$/.test(value.$attachment) &&
  Number.isInteger(value.size) &&
  (value.name === null || typeof value.name === "string");

const sizeInWords = (size) =>
  size < 1000 ? `${size} bytes` : size < 999_500 ? `${Math.round(size / 1000)} kB` : `${(size / 1e6).toFixed(1)} MB`;

const urlOf = async (digest, size, type) =>
  URL.createObjectURL(new Blob([await getFile(`attachments/${digest}`, { size })], { type }));

export function Attachment({ value: { $attachment: digest, size, media_type, name } }) {
  const [picture, setPicture] = useState();
  const [problem, setProblem] = useState();
  const figure = useRef();
  const type = media_type.toLowerCase();
  const previewed = PICTURES.includes(type) && size <= LARGEST_PREVIEW;
  const report = (error) => setProblem(error.message);

  // A picture is fetched when it scrolls into view, since a page may list hundreds.
  useEffect(() => {
    if (!previewed) return;
    let loading;
    const watch = new IntersectionObserver((seen) => {
      if (seen.some((each) => each.isIntersecting)) {
        loading ??= urlOf(digest, size, type).then((url) => (setPicture({ digest, url }), url), report);
      }
    });
    watch.observe(figure.current);
    return () => (watch.disconnect(), loading?.then(URL.revokeObjectURL));
  }, [digest, type]);

  async function save() {
    const href = await urlOf(digest, size, "application/octet-stream");
    Object.assign(document.createElement("a"), { href, download: name ?? "attachment" }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000); // A phone's browser first asks whether to save it.
  }

  const onerror = () => setProblem("It cannot be shown as a picture.");
  return h(
    "figure.attachment",
    { ref: figure },
    h(
      "figcaption",
      name && h("strong", name),
      h("span.muted", `${media_type}, ${sizeInWords(size)}`),
      h("button", { type: "button", onclick: () => save().catch(report) }, "Download"),
    ),
    // The frame has its height from the start, or a picture's arrival would move the buttons below it.
    previewed &&
      h(
        ".picture",
        picture?.digest === digest && h("img", { src: picture.url, alt: name ?? "An attached picture", onerror }),
      ),
    problem && h("p.notice.failed", { role: "alert" }, problem),
  );
}
