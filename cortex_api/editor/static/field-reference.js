// A reference to one config field: its path, its JSON Schema and its current value in the draft.

import { formMetadata, getValue, isObject, serializePath, submitEdit } from "./draft.js";

/** Inlines `$ref`, and reduces an `anyOf` to its first alternative if the non-null alternatives have one type. */
function resolveSchema({ $ref, anyOf, ...ownKeywords }) {
  const alternatives = anyOf?.filter((alternative) => alternative.type !== "null");
  const name = $ref?.split("/").at(-1);
  const definition = name ? { ...formMetadata.schema.$defs[name], name, description: undefined } : {};
  const hasSingleType = alternatives?.length === 1 || alternatives?.every(({ type }) => type === "string");
  return { ...(hasSingleType ? resolveSchema(alternatives[0]) : definition), ...ownKeywords };
}

export class FieldReference {
  static get root() {
    return new FieldReference([], formMetadata.schema);
  }

  /** `keepDepth` is the number of leading segments of `path` that stay in the file even if they become empty. */
  constructor(path, schema, keepDepth = 0, isRequired = false) {
    Object.assign(this, {
      path,
      keepDepth,
      isRequired,
      schema: resolveSchema(schema),
      id: serializePath(path),
      key: path.at(-1),
    });
  }

  get value() {
    return getValue(this.path);
  }

  /** The child keys that the schema defines: an object's properties, or the allowed keys of a map. */
  get keys() {
    return this.schema.propertyNames?.enum ?? Object.keys(this.schema.properties ?? {});
  }

  /** Whether an unset list differs from an empty list, for example by meaning "every tool server". */
  get hasImplicitItems() {
    const { type, default: defaultValue } = this.schema;
    return type === "array" && (defaultValue === null || defaultValue?.length > 0);
  }

  get entrySchema() {
    const { items, additionalProperties, patternProperties = {} } = this.schema;
    const schema = items ?? Object.values(patternProperties)[0] ?? additionalProperties;
    return isObject(schema) ? schema : {};
  }

  /** Selects the renderer. It is "json" if the schema has no usable type or the value does not match that type. */
  get kind() {
    const { schema, value } = this;
    const valueType =
      value === null ? undefined : Array.isArray(value) ? "array" : isObject(value) ? "object" : "scalar";
    if (["string", "integer", "number", "boolean"].includes(schema.type)) return isObject(value) ? "json" : "scalar";
    if (valueType && valueType !== schema.type) return "json";
    if (this.keys.length) return "section";
    const { type, properties } = resolveSchema(this.entrySchema);
    if (properties) return "cards";
    return !type || type === "object" ? "json" : schema.type === "array" ? "list" : "map";
  }

  getChild(segment, ...remainingSegments) {
    const { properties, required = [] } = this.schema;
    const path = [...this.path, segment];
    const schema = properties ? (Object.hasOwn(properties, segment) ? properties[segment] : {}) : this.entrySchema;
    const keepDepth = this.kind === "cards" ? path.length : this.keepDepth;
    // A list with implicit items stays when it is empty. Deleting it would restore a default such as "allow all".
    const child = new FieldReference(
      path,
      schema,
      this.hasImplicitItems ? Math.max(keepDepth, this.path.length) : keepDepth,
      required.includes(segment),
    );
    return remainingSegments.length ? child.getChild(...remainingSegments) : child;
  }

  setValue(value) {
    return submitEdit(this.path, value, this.keepDepth);
  }

  /** Removes this entry. Also removes an emptied `parent`, unless implicit items or its `keepDepth` require it. */
  removeFrom(parent) {
    return submitEdit(this.path, null, parent.hasImplicitItems ? parent.path.length : parent.keepDepth);
  }
}
