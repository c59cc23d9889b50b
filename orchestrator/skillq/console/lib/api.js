// HTTP API client. Every request carries the session token, and every failure throws an ApiError.
import { parseResponse } from "./json.js";
import { buildQueryString } from "./router.js";
import { session, signOut } from "./session.js";

const API_BASE_URL = new URL("../../v1/", import.meta.url);
const READ_TIMEOUT_MS = 15_000;
const INVALID_TOKEN_MESSAGE = "That token is not valid. It may have expired, or been revoked.";
const PENDING_JOB_KEY_PREFIX = "skillq.pending-job.";

export class ApiError extends Error {
  /** `status` is the HTTP status code, or 0 if no response arrived. */
  constructor(status, { code, message, details } = {}) {
    super(message ?? "The server does not answer.");
    Object.assign(this, { status, code: code ?? "UNAVAILABLE", details: details ?? {} });
    this.isUnavailable = status === 0 || status >= 500;
  }
}

/** Template tag that URL-encodes each interpolated value: encodePath`jobs/${id}`. */
export const encodePath = (literals, ...parts) => String.raw({ raw: literals }, ...parts.map(encodeURIComponent));

async function sendRequest(method, apiPath, { query, body, signal }, readResponse) {
  const { token } = session;
  if (!/^[!-~]+$/.test(token)) throw handleInvalidToken(token); // The token is not a valid header value.
  const isJson = body !== undefined && !(body instanceof Blob);
  const contentType = isJson ? "application/json" : "application/octet-stream";
  const headers = { authorization: `Bearer ${token}`, ...(body && { "content-type": contentType }) };
  let response, errorBody;
  try {
    const options = { method, headers, signal, body: isJson ? JSON.stringify(body) : body };
    response = await fetch(new URL(apiPath + buildQueryString(query), API_BASE_URL), options);
    if (response.ok) return await readResponse(response);
    errorBody = await response.json();
  } catch {
    throw new ApiError(0);
  }
  throw response.status === 401 ? handleInvalidToken(token) : new ApiError(response.status, errorBody?.error ?? {});
}

function handleInvalidToken(token) {
  if (token && token === session.token) signOut(INVALID_TOKEN_MESSAGE);
  return new ApiError(401, { code: "UNAUTHORIZED", message: INVALID_TOKEN_MESSAGE });
}

const readJson = async (response) => parseResponse(await response.text());

export const getJson = (apiPath, query) =>
  sendRequest("GET", apiPath, { query, signal: AbortSignal.timeout(READ_TIMEOUT_MS) }, readJson);
export const postJson = (apiPath, body = {}) => sendRequest("POST", apiPath, { body }, readJson);
export const deleteResource = (apiPath, query) => sendRequest("DELETE", apiPath, { query }, readJson);

/** Returns the 64-bit FNV-1a hash of `text`. crypto.subtle does not exist on a page that was served over plain HTTP. */
function hashText(text) {
  let hash = 0xcbf29ce484222325n;
  for (const byte of new TextEncoder().encode(text)) hash = BigInt.asUintN(64, (hash ^ BigInt(byte)) * 0x100000001b3n);
  return hash.toString(16);
}

/** crypto.randomUUID does not exist on a page that was served over plain HTTP. */
export function createUuid() {
  const createDigit = () => (crypto.getRandomValues(new Uint8Array(1))[0] % 16).toString(16);
  return "xxxxxxxx-xxxx-4xxx-8xxx-xxxxxxxxxxxx".replace(/x/g, createDigit);
}

/** A POST that creates a job. Until it succeeds, an equal request gets the same job id, and so creates no second job. */
export async function postJob(apiPath, body) {
  // sessionStorage outlasts a reload. The key is a hash, because `body` may contain secrets.
  const key = PENDING_JOB_KEY_PREFIX + hashText(JSON.stringify([session.token, apiPath, body]));
  const jobId = sessionStorage.getItem(key) ?? createUuid();
  sessionStorage.setItem(key, jobId);
  try {
    const result = await postJson(apiPath, { ...body, job_id: jobId });
    sessionStorage.removeItem(key);
    return result;
  } catch (error) {
    if (error.isUnavailable)
      error.message += " The job may exist. Sending the same request again from this tab creates no second one.";
    throw error;
  }
}

/** Resolves to null if `request` fails with a 4xx status, as it does for an expired job. Use it for optional data. */
export function ignoreClientError(request) {
  return request.catch((error) => (error.isUnavailable ? Promise.reject(error) : null));
}

/** Downloads `apiPath` as `fileName`. It uses fetch, because a link cannot send the Authorization header. */
export async function downloadFile(apiPath, fileName) {
  saveFile(await sendRequest("GET", apiPath, {}, (response) => response.blob()), fileName);
}

export function saveFile(content, fileName) {
  const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: fileName.split("/").pop() }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
