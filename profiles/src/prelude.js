// The globals that `!!js` expressions see. They describe the host; none of them can change it.
(({ env, cwd, platform, arch, home, profile }) => {
  const normalize = (path) => {
    const absolute = path.startsWith('/');
    const parts = [];
    for (const part of path.split('/')) {
      if (part === '..' && parts.length && parts.at(-1) !== '..') parts.pop();
      else if (part && part !== '.' && !(part === '..' && absolute)) parts.push(part);
    }
    return (absolute ? '/' : '') + parts.join('/') || '.';
  };
  const checked = (parts) => {
    if (parts.some((part) => typeof part !== 'string')) throw new TypeError('a path must be a string');
    return parts.filter(Boolean);
  };
  const join = (...parts) => normalize(checked(parts).join('/'));
  const basename = (path) => path.split('/').filter(Boolean).pop() ?? '';
  const modules = {
    path: {
      sep: '/',
      delimiter: ':',
      normalize,
      join,
      basename,
      dirname: (path) => join(path, '..'),
      extname: (path) => /.(\.[^.]*)$/.exec(basename(path))?.[1] ?? '',
      isAbsolute: (path) => path.startsWith('/'),
      resolve: (...parts) => checked(parts).reduce((at, part) => (part[0] === '/' ? join(part) : join(at, part)), cwd),
    },
    os: { homedir: () => env.HOME, tmpdir: () => env.TMPDIR || '/tmp', platform: () => platform, arch: () => arch },
  };
  const getBuiltinModule = (name) => {
    const module = modules[name.replace(/^node:/, '')];
    if (!module) throw new Error(`module ${name} is not available; only node:path and node:os are`);
    return module;
  };
  const services = {
    dshHomePath: (...parts) => join(home, ...parts),
    profileContext: { name: profile, dir: join(home, 'profiles', profile) },
    // An app takes its flags directly, so a row that copies them from here leaves its keys unset.
    headlessStartup: {},
    sdkAppStartup: {},
  };
  Object.assign(globalThis, services, {
    process: { env, platform, arch, cwd: () => cwd, getBuiltinModule },
    ctx: { ...services, get: (name) => services[name] },
  });

  const evaluate = eval;
  const stringify = JSON.stringify;
  const plain = (_, value) => {
    if (typeof value === 'number' && !Number.isFinite(value)) throw new TypeError(`the result is ${value}`);
    if (typeof value === 'function' || value instanceof Promise) throw new TypeError('the result is not plain data');
    return value;
  };
  return (code, asCondition) => stringify(asCondition ? Boolean(evaluate(code)) : evaluate(code), plain);
});
