// Prints the schemas of everyday Zod types. Given a reply for each, it prints those that Zod refuses.
import * as latest from 'zod';
import * as older from 'zod41';

function everyday(z) {
  const [flag, letter] = [z.boolean(), z.enum(['a', 'b'])];
  const strings = ['email', 'uuid', 'guid', 'ipv4', 'cidrv4', 'base64', 'nanoid', 'cuid2', 'ulid', 'e164', 'hostname'];
  return {
    ...Object.fromEntries([...strings, 'int', 'int32', 'float32', 'float64'].map((name) => [name, z[name]()])),
    ...Object.fromEntries(['date', 'time', 'datetime', 'duration'].map((name) => [name, z.iso[name]()])),
    record: z.record(z.string(), flag),
    partialRecord: z.partialRecord(letter, flag),
    shortKeys: z.record(z.string().min(1).max(3), flag),
    patternKeys: z.record(z.string().regex(/^[a-c]{2}$/), flag),
    nestedRecords: z.partialRecord(letter, z.record(z.string(), flag)),
    never: z.object({ a: z.never().optional(), b: flag }),
    tagged: z.discriminatedUnion('k', [z.object({ k: z.literal('a') }), z.object({ k: z.literal('b'), flag })]),
    lowercase: z.string().lowercase(),
    affixes: z.string().startsWith('a').max(3),
    described: z.string().readonly().meta({ deprecated: true, description: 'Old' }),
    nullable: flag.nullable(),
    json: z.json(),
  };
}

const types = Object.entries({ latest, older }).flatMap(([version, z]) =>
  Object.entries(everyday(z)).map(([name, type]) => ({
    name: `${version} ${name}`,
    type,
    schema: z.toJSONSchema(type),
  })),
);
if (process.argv[2]) {
  const replies = JSON.parse(process.argv[2]);
  const refused = types.filter(({ name, type }) => !type.safeParse(JSON.parse(replies[name])).success);
  console.log(
    '%j',
    refused.map(({ name }) => [name, replies[name]]),
  );
} else {
  console.log('%j', Object.fromEntries(types.map(({ name, schema }) => [name, schema])));
}
