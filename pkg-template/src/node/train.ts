import './install.js';

export * from '../train.js';
