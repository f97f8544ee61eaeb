// Text forms of values.

export function formatSeconds(seconds) {
  if (seconds == null) return "";
  const tenths = Math.round(seconds * 10);
  const [hours, minutes] = [Math.floor(tenths / 36_000), Math.floor(tenths / 600) % 60];
  const rest = ((tenths % 600) / 10).toFixed(1).padStart(4, "0");
  return hours ? `${hours}:${String(minutes).padStart(2, "0")}:${rest}` : `${minutes}:${rest}`;
}

export function formatSpan({ start_seconds, end_seconds, channel }) {
  return `${formatSeconds(start_seconds)} – ${formatSeconds(end_seconds)}${channel ? `, channel ${channel}` : ""}`;
}

export function formatPercent(fraction) {
  return `${Math.round(100 * fraction)}%`;
}

/** Keep the UTC offset that the server gave, and omit the fraction of a second. */
export function formatTime(isoTime) {
  return isoTime?.replace("T", " ").replace(/\.\d+/, "") ?? "";
}

export function formatLabels(labels) {
  return Object.entries(labels)
    .map((pair) => pair.join("="))
    .sort()
    .join(", ");
}

/** Text that starts like a formula gets a ' before it, as on the command line. */
export function formatCsv(rows) {
  const formatCell = (value) =>
    typeof value === "string"
      ? `"${value.replace(/^(?=\s*[=+\-@]|[\t\r'])/, "'").replaceAll('"', '""')}"`
      : (value ?? "");
  return `\ufeff${rows.map((row) => `${row.map(formatCell).join(",")}\r\n`).join("")}`;
}
