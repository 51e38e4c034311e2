// Reads an AsyncAPI document on standard input, and prints the parser's errors and what it understood.
const { readFileSync } = require("node:fs");
const { Parser } = require("@asyncapi/parser");

const ERROR = 0;

new Parser().parse(readFileSync(0, "utf8")).then(({ document, diagnostics }) => {
  const errors = diagnostics
    .filter(({ severity }) => severity === ERROR)
    .map(({ path, message }) => `${path.join("/")}: ${message}`);
  const fields = (messages) => Object.keys(messages.all()[0].payload()?.properties() ?? {});
  const operations = (document?.operations().all() ?? []).map((operation) => [
    operation.id(),
    { fields: fields(operation.messages()), reply: operation.reply() && fields(operation.reply().messages()) },
  ]);
  console.log(JSON.stringify({ errors, operations: Object.fromEntries(operations) }));
});
