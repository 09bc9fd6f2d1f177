// The report's data. The blocks are laid out by _block() in html.py.

const report = JSON.parse(byId("overview").textContent);
const files = JSON.parse(byId("files").textContent);
const isLone = report.input.kind === "elf" && files.length === 1;
const isPlan = report.totals.files.planned > 0;
// The blocks follow this script, so the first view need not wait for them.
const loaded = new Promise((resolve) => addEventListener("DOMContentLoaded", resolve));

const inContainer = (file, path) => (file.container ? file.container + "!" : "") + path;
files.forEach((file, index) => {
  file.index = index;
  file.name = inContainer(file, file.path);
  file.names = [file.name, ...(file.links ?? []).map((path) => inContainer(file, path))];
  // A file with nothing to patch belongs to a plan, if the others do.
  file.isPlan = isPlan && file.status !== "hardened";
});

const ARRAYS = { uint8: Uint8Array, int32: Int32Array, uint32: Uint32Array, float64: Float64Array };

function fromBase64(encoded) {
  if (Uint8Array.fromBase64) return Uint8Array.fromBase64(encoded);
  const text = atob(encoded);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return bytes;
}

async function unpack(id) {
  await loaded;
  const node = byId(id);
  if (!byId("end")) throw new Error("it is cut short");
  if (!node) return null;
  const stream = new DecompressionStream("gzip");
  const writer = stream.writable.getWriter();
  // A fault comes out at the other end too.
  writer.write(fromBase64(node.textContent)).then(() => writer.close()).catch(() => {});
  const buffer = await new Response(stream.readable).arrayBuffer();
  const size = new DataView(buffer).getUint32(0, true);
  const block = JSON.parse(new TextDecoder().decode(new Uint8Array(buffer, 8, size)));
  let offset = 8 + size;
  for (const [name, type, length] of block.arrays) {
    offset = Math.ceil(offset / 8) * 8;
    block[name] = new ARRAYS[type](buffer, offset, length);
    offset += block[name].byteLength;
  }
  block.address = sums(block.steps);
  return block;
}

function sums(steps) {
  for (let i = 1; i < steps.length; i++) steps[i] += steps[i - 1];
  return steps;
}

/** A file's functions, or null. Each of `names` has all spellings of one, a line for each. */
const functionsOf = (file) => file.list ??= unpack(`functions-${file.index}`);

let latest = null;

/** A file's sites and code. Only the latest file's are kept. */
async function sitesOf(file, list) {
  if (latest?.file === file) return latest;
  const sites = await unpack(`sites-${file.index}`);
  sites.file = file;
  sites.owner = sums(sites.ownerSteps);
  sites.ends = sums(sites.length.slice());
  sites.counts = report.columns.map(() => new Int32Array(list.state.length));
  sites.first = new Int32Array(list.state.length).fill(-1);
  for (let site = sites.owner.length - 1; site >= 0; site--) {
    const owner = sites.owner[site];
    sites.first[owner] = site;
    if (sites.column[site] < sites.counts.length) sites.counts[sites.column[site]][owner]++;
  }
  return latest = sites;
}

/** The sites of one function. */
function sitesIn(sites, row) {
  const found = [];
  for (let site = sites.first[row]; sites.owner[site] === row; site++) found.push(site);
  return found;
}

const stateOf = (list, row) => report.states[list.state[row]];
const functionName = (list, row) => list.names[row].split("\n", 1)[0] || `(${hex(list.address[row])})`;

const UNSIGNED_CODES = ["unsigned", "mostly_unsigned", "no_sites"];

/** The findings of a file that concern one of its functions. */
function findingsIn(file, list, sites, row) {
  const codes = stateOf(list, row) === "unsigned" ? [...UNSIGNED_CODES] : [];
  if (stateOf(list, row) === "out_of_scope" && sites.first[row] < 0) codes.push("left_out");
  for (const site of sitesIn(sites, row)) {
    if (report.forms[sites.form[site]] !== "skipped") continue;
    const prefix = sites.column[site] < report.columns.length ? "" : "uncounted_";
    codes.push(prefix + report.reasons[sites.reason[site]].code);
  }
  return codes.length ? file.findings.filter((finding) => codes.includes(finding.code)) : [];
}
