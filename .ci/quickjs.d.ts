// What scripts find in QuickJS beyond the standard built-ins, for the type check in lint-scripts.
declare class InternalError extends Error {}
declare var console: Record<"debug" | "error" | "info" | "log" | "warn", (...values: unknown[]) => void>;

// The globals of a workflow, as docs/workflows.md describes them.
interface AgentOptions {
  label?: string;
  phase?: string;
  schema?: object;
  model?: string;
  provider?: string;
  preset?: string;
  retries?: number;
  timeout?: number;
  budget?: { maxTokens?: number; maxCost?: number; maxSteps?: number; maxTimeMs?: number };
  worktree?: boolean;
}

interface AgentDetails {
  ok: boolean;
  value: any;
  error: { code: string; message: string } | null;
  partial: any;
  childId: string;
  attempts: number;
  worktree: { branch: string; diff: string; path: string } | null;
}

declare var args: any;
declare function agent(prompt: string, options: AgentOptions & { details: true }): Promise<AgentDetails>;
declare function agent(prompt: string, options?: AgentOptions & { details?: false }): Promise<any>;
declare function parallel<T>(functions: (() => T)[]): Promise<(Awaited<T> | null)[]>;
declare function pipeline<T>(items: T[], ...stages: ((previous: any, item: T, index: number) => unknown)[]): Promise<any[]>;
declare function sleep(ms: number): Promise<void>;
declare function phase(title: string): void;
declare function log(...values: unknown[]): void;
