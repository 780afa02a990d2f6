// Hides what matches a pattern in every tool result, and refuses forced pushes.
export const inject = ['tools'];

export function apply(ctx, config) {
  const secret = new RegExp(config.pattern ?? 'sk-[\\w-]{8,}', 'g');

  ctx.on('tools/post-execute', async (call, next) => {
    const result = await next();
    return { ...result, text: result.text.replace(secret, '[hidden]') };
  });

  ctx.tools.guard(
    (call) => (/\bgit\b.*\bpush\b.*(--force|\s-f\b)/.test(call.arguments.command) ? 'forced pushes are off' : null),
    { tools: ['bash'] },
  );
}
