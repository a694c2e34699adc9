// What a person has typed, kept outside the components so that it outlasts a change of page and a reload.

import { useLayoutEffect, useReducer } from "./dom.js";

class Shelf {
  #values = new Map();
  #readers = new Set();

  constructor(storage) {
    this.storage = storage;
    addEventListener("storage", ({ storageArea, key }) => {
      if (storageArea === storage && this.#values.delete(key)) this.#tell(key); // Another tab wrote it.
    });
  }

  get(name) {
    const key = `waypost:${name}`;
    if (!this.#values.has(key)) this.#values.set(key, JSON.parse(this.storage.getItem(key)));
    return this.#values.get(key);
  }

  /** Null removes it. */
  set(name, value) {
    const key = `waypost:${name}`;
    this.#values.set(key, value);
    this.storage.removeItem(key);
    try {
      if (value !== null) this.storage.setItem(key, JSON.stringify(value));
    } catch {
      // The browser's quota is used up, so the value lasts only as long as this page.
    }
    this.#tell(key);
  }

  /** A hook: `[value, set]`, alike in every component that uses this name. */
  use(name, fallback) {
    const [, redraw] = useReducer((times) => times + 1, 0);
    useLayoutEffect(() => {
      const reader = { key: `waypost:${name}`, redraw };
      this.#readers.add(reader);
      return () => this.#readers.delete(reader);
    }, [name]);
    return [this.get(name) ?? fallback, (value) => this.set(name, value)];
  }

  #tell(key) {
    for (const reader of this.#readers) if (reader.key === key) reader.redraw();
  }
}

export const inThisTab = new Shelf(sessionStorage);
export const inThisBrowser = new Shelf(localStorage);
