import './onnx/index.js';
import '../transformers/runtime.js';
import { BertModel, env } from '@huggingface/transformers';
import { offerDevices } from '../transformers/devices.js';

offerDevices({ BertModel, env });
