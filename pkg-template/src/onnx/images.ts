// Between the pixels of a canvas and the elements of a tensor.

import { invalid } from '../error.js';
import type { TypedArray } from './arrays.js';

export type ImageFormat = 'RGB' | 'RGBA' | 'BGR' | 'RBG';
export type ImageSource = ImageData | HTMLImageElement | ImageBitmap | string;

interface LayoutOptions {
  /** `NCHW` unless it is set. */
  tensorLayout?: 'NCHW' | 'NHWC';
  /**
   * An element is `(byte + bias) / mean`, and a byte is `(element - bias) * mean`. By default the bias is 0 and the mean
   * 255. A list is in the order RGBA.
   */
  norm?: { bias?: number | readonly number[]; mean?: number | readonly number[] };
}

export interface FromImageOptions extends LayoutOptions {
  /** By default `RGBA` for an image element, and `RGB` for the others. */
  tensorFormat?: ImageFormat;
  resizedWidth?: number;
  resizedHeight?: number;
}

export interface ToImageOptions extends LayoutOptions {
  /** The order of the tensor's channels. `RGB` unless it is set. */
  format?: ImageFormat;
}

const RGBA = 'RGBA';

const ofColor = (given: number | readonly number[] | undefined, color: number): number | undefined =>
  typeof given === 'number' ? given : given?.[color];

/** For each channel of a tensor, its place in a pixel and its scale. */
function channelsOf(format: string, { norm }: LayoutOptions): { color: number; bias: number; mean: number }[] {
  if (!/^(RGBA?|BGR|RBG)$/.test(format)) throw invalid(`${format} is not a format of images`);
  const colors = [...format].map((letter) => RGBA.indexOf(letter));
  return colors.map((color) => ({
    color,
    bias: ofColor(norm?.bias, color) ?? 0,
    mean: ofColor(norm?.mean, color) ?? 255,
  }));
}

async function load(src: string): Promise<HTMLImageElement> {
  const image = Object.assign(new Image(), { crossOrigin: 'anonymous', src });
  await image.decode();
  return image;
}

async function pixelsOf(source: ImageSource, options: FromImageOptions): Promise<ImageData> {
  const image = typeof source === 'string' ? await load(source) : source;
  const { resizedWidth: width = image.width, resizedHeight: height = image.height } = options;
  // A canvas would lose the color of what is transparent.
  if ('data' in image && width === image.width && height === image.height) return image;
  const context = new OffscreenCanvas(width, height).getContext('2d') as OffscreenCanvasRenderingContext2D;
  context.drawImage('data' in image ? await createImageBitmap(image) : image, 0, 0, width, height);
  return context.getImageData(0, 0, width, height);
}

/** The elements and their dims. */
export async function fromImage(source: ImageSource, options: FromImageOptions): Promise<[Float32Array, number[]]> {
  const { data, width, height } = await pixelsOf(source, options).catch((thrown) => {
    throw invalid(`the image cannot be read: ${thrown}`);
  });
  const channels = channelsOf(options.tensorFormat ?? (Object(source).tagName ? RGBA : 'RGB'), options);
  const count = width * height;
  const isPlanar = options.tensorLayout !== 'NHWC';
  const elements = new Float32Array(count * channels.length);
  channels.forEach(({ color, bias, mean }, channel) => {
    for (let pixel = 0; pixel < count; pixel++) {
      const at = isPlanar ? channel * count + pixel : pixel * channels.length + channel;
      elements[at] = ((data[4 * pixel + color] as number) + bias) / mean;
    }
  });
  return [elements, isPlanar ? [1, channels.length, height, width] : [1, height, width, channels.length]];
}

/** Of the first image in the batch. */
export function toImageData(elements: TypedArray, dims: readonly number[], options: ToImageOptions): ImageData {
  if (!globalThis.ImageData) throw invalid('only a browser has ImageData');
  const channels = channelsOf(options.format ?? 'RGB', options);
  const isPlanar = options.tensorLayout !== 'NHWC';
  const [depth = 0, height = 0, width = 0] = isPlanar ? dims.slice(1) : [dims[3], dims[1], dims[2]];
  if (dims.length !== 4 || depth < channels.length || !elements.length) {
    throw invalid(`a tensor of [${dims}] is no image of ${channels.length} channels`);
  }
  const count = width * height;
  const data = new Uint8ClampedArray(4 * count).fill(255);
  channels.forEach(({ color, bias, mean }, channel) => {
    for (let pixel = 0; pixel < count; pixel++) {
      const at = isPlanar ? channel * count + pixel : pixel * depth + channel;
      data[4 * pixel + color] = (Number(elements[at]) - bias) * mean;
    }
  });
  return new ImageData(data, width);
}

export function toDataURL(image: ImageData): string {
  if (!globalThis.document) throw invalid('only a page can make a data URL');
  const canvas = Object.assign(document.createElement('canvas'), { width: image.width, height: image.height });
  canvas.getContext('2d')?.putImageData(image, 0, 0);
  return canvas.toDataURL();
}
