import './install.js';

export * from '../ai/index.js';
