// A script plugin's end of the bridge. It takes the host's functions, then the module, and gives
// the function that receives each line.
((host) => {
  const show = (value) => (typeof value === 'string' || value instanceof Error ? String(value) : JSON.stringify(value));
  const log = (...values) => host.log(values.map(show).join(' '));
  globalThis.console = { log, debug: log, info: log, warn: log, error: log };

  // Half a character, as `slice` can leave, is no valid JSON text for the host.
  const whole = (_, value) => (typeof value === 'string' ? value.toWellFormed() : value);
  const send = (message) => host.send(JSON.stringify({ jsonrpc: '2.0', ...message }, whole));
  const waiting = new Map();
  let lastId = 0;
  const ask = (method, params) =>
    new Promise((resolve, reject) => {
      send({ id: ++lastId, method, params });
      waiting.set(lastId, { resolve, reject });
    });

  const manifest = { tools: [], sections: [], commands: [], records: [], models: [], listeners: [] };
  const handlers = { tools: new Map(), commands: new Map(), models: new Map(), listeners: [] };
  let applying = true;
  const declare = (kind, item) => {
    if (!applying) throw new Error('a plugin registers everything in apply()');
    manifest[kind].push(item);
  };
  const callable = (handler, what) => {
    if (typeof handler !== 'function') throw new TypeError(`${what} must be a function`);
    return handler;
  };
  const on = (event, handler, options) => {
    declare('listeners', { ...options, event });
    handlers.listeners.push(callable(handler, `the listener of ${event}`));
  };
  const services = {
    tools: {
      register({ execute, ...tool }) {
        declare('tools', tool);
        handlers.tools.set(tool.name, callable(execute, `execute of the tool ${tool.name}`));
      },
      guard: (handler, options) => on('tools/guard', handler, options),
    },
    systemPrompt: { section: (section) => declare('sections', section) },
    commands: {
      register({ run, ...command }) {
        declare('commands', command);
        handlers.commands.set(command.name, callable(run, `run of the command ${command.name}`));
      },
    },
    llm: {
      registerAdapter(provider, stream) {
        declare('models', provider);
        handlers.models.set(provider, callable(stream, `the adapter of ${provider}`));
      },
    },
    sessions: {
      registerType: (type) => declare('records', type),
      append: (sessionId, type, data) => ask('session/append', { sessionId, type, data }),
      records: (sessionId, type) => ask('session/records', { sessionId, type }),
    },
    agents: { send: (sessionId, text, delivery) => ask('agent/send', { sessionId, text, delivery }) },
  };

  // A request's data, with methods that act on its agent.
  const withMethods = (data, request) =>
    Object.assign(
      Object.create({
        append: (type, data) => ask('session/append', { request, type, data }),
        records: (type) => ask('session/records', { request, type }),
        send: (text, delivery) => ask('agent/send', { request, text, delivery }),
        execute: (name, args) => ask('tools/execute', { request, name, arguments: args }),
        delta: (text) => send({ method: 'model/delta', params: { request, text } }),
      }),
      data,
    );

  return (module) => {
    const methods = {
      async initialize({ config }) {
        const plugin = module.default ?? module;
        const apply = typeof plugin === 'function' ? plugin : plugin.apply;
        const inject = plugin.inject ?? module.inject ?? [];
        const missing = (Array.isArray(inject) ? inject : Object.keys(inject)).find((name) => !Object.hasOwn(services, name));
        if (missing !== undefined) {
          const known = Object.keys(services).join(', ');
          throw new Error(`a script can inject ${known}, but not ${missing}; see docs/plugins.md#porting-a-dsh-plugin`);
        }
        await callable(apply, 'the export apply').call(plugin, { ...services, on }, config);
        applying = false;
        return manifest;
      },
      'tool/call': (call, id) => handlers.tools.get(call.name)(call.arguments, withMethods(call, id)),
      'command/run': (command, id) => handlers.commands.get(command.name)(command.text, withMethods(command, id)),
      'model/stream': (request, id) => handlers.models.get(request.config.provider)(withMethods(request, id)),
      event: ({ listener, data }, id) =>
        handlers.listeners[listener](withMethods(data, id), (changes) => ask('next', { request: id, changes })),
    };

    const answer = async ({ id, method, params }) => {
      try {
        send({ id, result: (await methods[method](params, id)) ?? null });
      } catch (error) {
        // With no memory left for an error, QuickJS throws null.
        if (error === null || error?.message === 'out of memory') return host.outOfMemory();
        const where = method === 'initialize' && error?.stack ? `\n${error.stack.split('\n')[0]}` : '';
        send({ id, error: { code: -32000, message: `${error?.message ?? error}${where}`, data: { code: error?.code } } });
      }
    };

    return (line) => {
      const message = JSON.parse(line);
      if (message.id === undefined) return;
      if (message.method) return void answer(message);
      const { resolve, reject } = waiting.get(message.id);
      waiting.delete(message.id);
      if (message.error) reject(new Error(message.error.message));
      else resolve(message.result);
    };
  };
});
