// The modes of embedding models and classifiers: what each asks the user for, sends, and reads from the reply.
//
// `candidates` describes the second field, in a mode that scores a list of texts or labels against the message.
// `request` makes the request, and `read` turns the reply to that request's body into what results.js shows.

const toModel = (id, body) => ({ path: `models/${id}`, body });

export const TASKS = {
  embed: {
    placeholder: "A text to embed",
    request: (id, text, options) => toModel(id, { inputs: text, ...options }),
    read: (vector) => ({ vector }),
  },
  compare: {
    placeholder: "A text to compare with the others",
    candidates: { label: "Other texts, one on each line", separator: "\n", missing: "Add a text to compare it with." },
    request: (id, text, options, sentences) => toModel(id, { inputs: { source_sentence: text, sentences }, ...options }),
    read: (cosines, { inputs }) => ({
      columns: ["Text", "Cosine"],
      scores: cosines.map((score, index) => ({ label: inputs.sentences[index], score })),
    }),
  },
  classify: {
    placeholder: "A text to classify",
    request: (id, text, options) => toModel(id, { inputs: text, ...options }),
    read: ([scores]) => ({ columns: ["Label", "Score"], scores }),
  },
  rerank: {
    placeholder: "A query",
    candidates: { label: "Documents, one on each line", separator: "\n", missing: "Add a document to rank." },
    request: (model, query, options, documents) => ({ path: "v1/rerank", body: { model, query, documents, ...options } }),
    read: ({ results }, { documents }) => ({
      columns: ["Document", "Relevance"],
      scores: results.map(({ index, relevance_score: score }) => ({ label: documents[index], score })),
    }),
  },
  zero_shot: {
    placeholder: "A text to classify",
    candidates: { label: "Labels, separated by commas or lines", separator: /[,\n]/, missing: "Add a label to choose from." },
    request: (id, text, options, labels) =>
      toModel(id, { inputs: text, parameters: { candidate_labels: labels, ...options } }),
    read: (scores) => ({ columns: ["Label", "Score"], scores }),
  },
};
