// NestJS microservices as a contender: a service that echoes, and its client, in one process.

import { connect } from 'node:net';

import 'reflect-metadata';
import { Controller, Module } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { ClientProxyFactory, MessagePattern, Transport } from '@nestjs/microservices';
import { firstValueFrom } from 'rxjs';

import { run } from './workload.js';

// Decorators are applied by hand, so that there is nothing to compile.
function echoModule(pattern) {
  class Echo {
    echo(order) {
      return order;
    }
  }
  MessagePattern(pattern)(Echo.prototype, 'echo', Object.getOwnPropertyDescriptor(Echo.prototype, 'echo'));
  Controller()(Echo);
  class EchoModule {}
  Module({ controllers: [Echo] })(EchoModule);
  return EchoModule;
}

// KafkaJS leaves Nagle's algorithm on.
const socketFactory = ({ host, port, onConnect }) => connect({ host, port, noDelay: true }, onConnect);

function transportFor({ url, name, settings }) {
  const { protocol, host, hostname, port } = new URL(url);
  if (protocol === 'redis:') {
    const options = { host: hostname, port: Number(port), enableAutoPipelining: settings.pipeline };
    return { transport: Transport.REDIS, options };
  }
  const numbers = Object.entries(settings.consumer).map(([option, value]) => [option, Number(value)]);
  const options = {
    client: { brokers: [host], socketFactory },
    consumer: { groupId: name, ...Object.fromEntries(numbers) },
    subscribe: { fromBeginning: true },
    run: { partitionsConsumedConcurrently: settings.concurrency ?? 1 },
  };
  return { transport: Transport.KAFKA, options };
}

await run(async (job) => {
  const transport = transportFor(job);
  const service = await NestFactory.createMicroservice(echoModule(job.name), { ...transport, logger: ['error'] });
  await service.listen();
  const client = ClientProxyFactory.create(transport);
  client.subscribeToResponseOf?.(job.name);
  await client.connect();
  return (order) => firstValueFrom(client.send(job.name, order));
});
