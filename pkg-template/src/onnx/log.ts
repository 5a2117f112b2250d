import type { Report } from '../engine.js';

export type LogLevel = 'verbose' | 'info' | 'warning' | 'error' | 'fatal';

/** Pages set it through `env`. */
export const log: { level: LogLevel | undefined } = { level: 'warning' };

export function warn(message: string): void {
  if (log.level !== 'error' && log.level !== 'fatal') console.warn(`lanecast: ${message}`);
}

export function onReport(report: Report): void {
  if (report.kind === 'warning') warn(report.message);
  if (report.kind === 'detail' && log.level === 'verbose') console.debug(`lanecast: ${report.message}`);
}
