// The page of a signed link: one question. The link's fragment is its token.

import { get, post, useOnlyToken } from "./lib/api.js";
import { h, render } from "./lib/dom.js";
import { poll } from "./lib/polling.js";
import { empty } from "./parts/common.js";
import { Question } from "./questions/question.js";

const DEAD_ENDS = { 401: ["lock", "This link does not work"], 404: ["search", "Not found"] };

let standing;

async function update() {
  let problem;
  try {
    standing = await get("question");
  } catch (error) {
    problem = error;
  }
  // A link that expires while its page is open takes the question away, unless that is closed already.
  const deadEnd = !standing?.decision && DEAD_ENDS[problem?.status];
  const send = (answer) => post("answer", answer).finally(polling.now);
  const { question, decision, user, read_only } = standing ?? {};
  render(
    h(
      "main.linked",
      problem && !DEAD_ENDS[problem.status] && h("p.notice.failed", { role: "alert" }, problem.message),
      deadEnd
        ? empty(...deadEnd, problem.message)
        : standing && h(".card", { key: "card" }, h(Question, { question, decision, user, send: !read_only && send })),
    ),
    document.body,
  );
}

useOnlyToken(location.hash.slice(1));
document.body.replaceChildren();
const polling = poll(update);
addEventListener("hashchange", () => location.reload());
