// Formatting of numbers, durations, timestamps and sizes.

const decimalFormat = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });
const compactFormat = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const formatNumber = (value) => decimalFormat.format(value);
export const formatCompact = (value) => compactFormat.format(value);
export const formatCount = (amount, noun) => `${formatNumber(amount)} ${noun}${amount === 1 ? "" : "s"}`;
export const formatPercent = (part, whole) => (whole ? `${+((100 * part) / whole).toFixed(1)}%` : "–");
export const sumValues = (values) => values.reduce((total, value) => total + value, 0);
export const truncateText = (text, maxLength) => (text.length > maxLength ? `${text.slice(0, maxLength - 1)}…` : text);
export const getSecondsBetween = (from, to) => (new Date(to) - new Date(from)) / 1000;
export const isFinal = (status) => ["success", "error", "cancelled"].includes(status);

export function formatDuration(seconds) {
  if (seconds == null) return "–";
  if (seconds < 1) return `${+(Math.max(seconds, 0) * 1000).toPrecision(seconds < 0.01 ? 2 : 3)} ms`;
  if (seconds < 60) return `${+seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ${Math.floor(seconds % 60)} s`;
  if (seconds < 86400) return `${Math.floor(seconds / 3600)} h ${Math.floor((seconds % 3600) / 60)} min`;
  return `${Math.floor(seconds / 86400)} d ${Math.floor((seconds % 86400) / 3600)} h`;
}

export function formatRelativeTime(time) {
  const seconds = Math.round(getSecondsBetween(time, Date.now()));
  if (Math.abs(seconds) < 2) return "just now";
  const text = formatDuration(Math.abs(seconds)).split(" ").slice(0, 2).join(" ");
  return seconds > 0 ? `${text} ago` : `in ${text}`;
}

export const formatTime = (time) => new Date(time).toLocaleTimeString("en-GB");
export const formatDateTime = (time) =>
  `${new Date(time).toLocaleDateString("en-GB", { dateStyle: "medium" })} ${formatTime(time)}`;

export function formatBytes(size) {
  const power = Math.min(Math.floor(Math.log2(size || 1) / 10), 4);
  return `${+(size / 1024 ** power).toFixed(1)} ${["B", "KB", "MB", "GB", "TB"][power]}`;
}
