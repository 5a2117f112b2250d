import './install.js';

export * from '../check.js';
