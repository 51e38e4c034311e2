// The calls and latency workloads, as benches/workload defines them for the Rust contenders.

import { readFileSync } from 'node:fs';

const FIRST_ID = 100_000_001;
const PRIME = 1_000_003;
const TICK_US = 10_000;

const mix = (number) => (number % PRIME) ** 2 % PRIME;

const orderWith = (id) => ({
  id,
  customer: 'customer-20931@example.com',
  items: [1, 2, 3].map((quantity) => ({
    sku: `SKU-4711-${quantity}`,
    quantity,
    cents: 1000 + (mix(id + quantity) % 9000),
  })),
});

const checksum = ({ id, customer, items }) =>
  items.reduce((sum, item) => sum + item.quantity * item.cents + item.sku.length, mix(id) + customer.length);

function cpuMicros(pid) {
  const fields = readFileSync(`/proc/${pid}/stat`, 'utf8').split(') ').at(-1).split(' ');
  return (Number(fields[11]) + Number(fields[12])) * TICK_US;
}

const usage = (job) => ({
  client: cpuMicros(process.pid),
  broker: job.broker_pids.reduce((sum, pid) => sum + cpuMicros(pid), 0),
  at: performance.now(),
});

const peakMegabytes = () =>
  (Number(readFileSync('/proc/self/status', 'utf8').match(/VmHWM:\s*(\d+)/)[1]) * 1024) / 1e6;

/** Makes `count` calls from `callers` callers, checks each reply, and returns how long each took. */
async function callAll(call, firstId, count, callers) {
  const waits = [];
  let nextId = firstId;
  const caller = async () => {
    while (nextId < firstId + count) {
      const order = orderWith(nextId++);
      const sent = performance.now();
      const reply = await call(order);
      waits.push((performance.now() - sent) * 1000);
      if (reply.id !== order.id || checksum(reply) !== checksum(order)) {
        throw new Error(`the call for order ${order.id} got ${JSON.stringify(reply)}`);
      }
    }
  };
  await Promise.all(Array.from({ length: callers }, caller));
  return waits;
}

/** Runs the job in the first argument on the function that `start` returns, prints the outcome and exits. */
export async function run(start) {
  const job = JSON.parse(process.argv[2]);
  const { workload, count } = job.settings;
  const callers = { calls: 64, latency: 1 }[workload];
  if (!callers) throw new Error(`NestJS does not run ${workload}`);

  const starting = performance.now();
  const call = await start(job);
  const startMs = performance.now() - starting;
  // As many calls again come first, so that the timed ones run compiled code.
  await callAll(call, FIRST_ID, count, callers);
  const begin = usage(job);
  const waits = await callAll(call, FIRST_ID + count, count, callers);
  const end = usage(job);

  waits.sort((a, b) => a - b);
  const percentile = (percent) => waits[Math.floor((waits.length * percent) / 100)];
  const outcome = {
    per_second: (waits.length * 1000) / (end.at - begin.at),
    p50_us: percentile(50),
    p99_us: percentile(99),
    client_cpu_us: (end.client - begin.client) / count,
    broker_cpu_us: (end.broker - begin.broker) / count,
    peak_mb: peakMegabytes(),
    start_ms: startMs,
    stop_ms: 0,
  };
  process.stdout.write(`${JSON.stringify(outcome)}\n`, () => process.exit(0));
}
