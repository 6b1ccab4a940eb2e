// Figures and times as text.

export const NONE = "–";
export const UNKNOWN = "unknown";
export const HOUR_S = 3600;
export const DAY_S = 24 * HOUR_S;

const numbers = (options) => new Intl.NumberFormat("en-US", options).format;
const dates = (options) => new Intl.DateTimeFormat("en-US", { timeZone: "UTC", ...options }).format;
const monthAndDay = dates({ month: "short", day: "numeric" });
const decimals = [0, 1, 2, 3].map((digits) =>
  numbers({ minimumFractionDigits: digits, maximumFractionDigits: digits }),
);

export const whole = decimals[0];
export const brief = numbers({ notation: "compact", maximumSignificantDigits: 3 });
export const count = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
export const percent = (part, all) => (all ? `${decimals[1]((100 * part) / all)}%` : NONE);

export function seconds(value) {
  if (value > 0 && value < 0.005) return "<0.01 s";
  return `${decimals[value < 10 ? 2 : value < 100 ? 1 : 0](value)} s`;
}

// A turn can take far less than a second, and cost far less than a cent.
export function fineSeconds(value) {
  if (value === 0 || value >= 1) return seconds(value);
  return value < 0.0005 ? "<0.001 s" : `${decimals[3](value)} s`;
}

const threeDigits = numbers({ minimumSignificantDigits: 3, maximumSignificantDigits: 3 });
export const money = (value) => (value > 0 && value < 1 ? threeDigits : decimals[2])(value);

const iso = (atS) => new Date(atS * 1000).toISOString();
export const isoDay = (atS) => iso(atS).slice(0, 10);
export const day = (atS) => monthAndDay(atS * 1000);
export const minute = (atS) => iso(atS).slice(11, 16);
export const clock = (atS) => iso(atS).slice(11, 19);
export const moment = (atS) => `${day(atS)}, ${minute(atS)}`;

// A cause, an outcome or a guard, as the ledger spells it.
export const words = (code) => code[0].toUpperCase() + code.slice(1).replaceAll("_", " ");
