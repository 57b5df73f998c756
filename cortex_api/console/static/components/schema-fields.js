// Form fields for the flat JSON Schema of a tool server's form. The API validates the values.

import { h, renderField } from "../dom.js";
import { renderSelect } from "./layout.js";

/** Returns [value, label] pairs, or undefined if `schema` is not an enumeration. */
function getEnumOptions(schema) {
  const constSchemas = (schema.oneOf ?? schema.anyOf)?.filter(
    (option) => option?.const !== undefined,
  );
  if (constSchemas?.length)
    return constSchemas.map((option) => [option.const, option.title ?? option.const]);
  return schema.enum?.map((value, index) => [value, schema.enumNames?.[index] ?? value]);
}

/** Returns [element, readValue]. `readValue` returns undefined if the control is empty. */
function createControl(schema, required) {
  const multiple = schema.type === "array";
  const options =
    getEnumOptions((multiple && schema.items) || schema) ??
    (schema.type === "boolean" && [
      [true, "Yes"],
      [false, "No"],
    ]);
  if (options) {
    const element = renderSelect({ required, multiple }, [
      ...(multiple ? [] : [["", ""]]),
      ...options.map(([, label], index) => [index, String(label)]),
    ]);
    for (const option of element.options)
      option.selected =
        option.value !== "" && [schema.default].flat().includes(options[option.value][0]);
    const getSelectedValues = () =>
      [...element.selectedOptions]
        .filter(({ value }) => value)
        .map(({ value }) => options[value][0]);
    return [
      element,
      () => (multiple && getSelectedValues().length ? getSelectedValues() : getSelectedValues()[0]),
    ];
  }
  const isNumber = ["number", "integer"].includes(schema.type);
  const type = isNumber ? "number" : schema.format === "date" ? "date" : "text";
  const element = h("input", {
    type,
    required,
    step: schema.type === "number" && "any",
    value: schema.default,
  });
  const parseValue = isNumber ? Number : multiple || schema.type === "object" ? JSON.parse : String;
  return [element, () => (element.value ? parseValue(element.value) : undefined)];
}

export function createSchemaFields(schema) {
  const properties = Object.entries(schema?.properties ?? {}).map(([name, propertySchema]) => {
    const [element, readValue] = createControl(
      propertySchema,
      Boolean(schema.required?.includes(name)),
    );
    return {
      name,
      readValue,
      field: renderField(
        String(propertySchema.title ?? name),
        element,
        propertySchema.description && String(propertySchema.description),
      ),
    };
  });
  return {
    fields: h(
      ".grid",
      properties.map((property) => property.field),
    ),
    readValues: () =>
      Object.fromEntries(properties.map(({ name, readValue }) => [name, readValue()])),
  };
}
