// The value that the reader has given each symbol, and what follows from those values.

import { FormulaError, compile, namesIn } from "./formula.js";

const NEAREST_REACH = 2048n;

export class Sizes {
  constructor(dump) {
    this.symbols = dump.symbols;
    this.guards = [...dump.guards, ...dump.symbols.flatMap(boundsOf)];
    this.compiled = new Map();
    this.known = new Map();
    this.reset();
  }

  /** Goes back to the example values. */
  reset() {
    this.given = new Map();
    this.update();
  }

  set(name, value) {
    this.given.set(name, value);
    this.update();
  }

  /** A symbol that the reader has not set keeps its example value if its bound allows, and else follows the bound. */
  update() {
    this.values = new Map();
    this.known.clear();
    for (const { name, example, lower, upper } of this.symbols) {
      const bound = upper === null ? null : this.evaluate(String(upper), this.values);
      const usual = BigInt(example ?? bound ?? lower ?? 1);
      this.values.set(name, this.given.get(name) ?? (bound !== null && bound < usual ? bound : usual));
    }
  }

  /** The value of a formula or condition from the dump, or null where it has none. */
  of(formula) {
    if (typeof formula === "number") return BigInt(formula);
    if (!this.known.has(formula)) this.known.set(formula, this.evaluate(formula, this.values));
    return this.known.get(formula);
  }

  evaluate(text, values) {
    try {
      if (!this.compiled.has(text)) this.compiled.set(text, compile(text));
      return this.compiled.get(text)(values);
    } catch (error) {
      if (error instanceof FormulaError) return null;
      throw error;
    }
  }

  holds(guard) {
    return this.of(guard.condition) === true;
  }

  /** The symbols that a guard speaks of. */
  namesIn(guard) {
    return [...namesIn(guard.condition)].filter((name) => this.values.has(name));
  }

  /** The closest values of one symbol, below and above its own, at which every guard on it holds. */
  nearest(name) {
    const follows = (guard) => guard.kind === "bound" && guard.symbol !== name && !this.given.has(guard.symbol);
    const guards = this.guards.filter((guard) => this.namesIn(guard).includes(name) && !follows(guard));
    const values = new Map(this.values);
    const fits = (value) => {
      values.set(name, value);
      return guards.every((guard) => this.evaluate(guard.condition, values) === true);
    };
    const start = this.values.get(name);
    return [-1n, 1n].flatMap((direction) => {
      for (let step = 1n; step <= NEAREST_REACH; step++) {
        if (fits(start + direction * step)) return [start + direction * step];
      }
      return [];
    });
  }

  /** Such as "batch=8, seq=512". */
  describe(names = [...this.values.keys()]) {
    return names.map((name) => `${name}=${this.values.get(name)}`).join(", ");
  }
}

/** A symbol's own range, as guards, so that a value outside it is flagged in the same way. */
function boundsOf({ name, lower, upper, source }) {
  const conditions = [lower !== null && `${name} >= ${lower}`, upper !== null && `${name} <= ${upper}`];
  return conditions.filter(Boolean).map((condition) => ({ condition, kind: "bound", symbol: name, source }));
}
