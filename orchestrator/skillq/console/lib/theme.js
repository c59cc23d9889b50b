// The color theme. It follows the operating system until the user selects the opposite one.

const STORAGE_KEY = "skillq.theme";
const getSystemTheme = () => (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");

export const getOppositeTheme = () =>
  (localStorage.getItem(STORAGE_KEY) ?? getSystemTheme()) === "dark" ? "light" : "dark";

export function applyTheme() {
  document.documentElement.dataset.theme = localStorage.getItem(STORAGE_KEY) ?? "system";
}

export function switchTheme() {
  if (getOppositeTheme() === getSystemTheme()) localStorage.removeItem(STORAGE_KEY);
  else localStorage.setItem(STORAGE_KEY, getOppositeTheme());
  applyTheme();
}
