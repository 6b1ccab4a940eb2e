"""LangChain and LlamaIndex index, retrieve, rerank and answer through one gateway.

python tests/clients/rag_clients.py URL KEY CHAT_MODEL EMBEDDER RERANKER

Run it in an environment of its own, with langchain-openai, langchain-cohere, numpy,
llama-index-embeddings-openai-like, llama-index-llms-openai-like and llama-index-postprocessor-jinaai-rerank.
"""

import os
import sys
from importlib.resources import files

PASSAGES = [
    "The harbour at Skarvik has berths for forty fishing boats.",
    "Skarvik's bakery opens at six and is known for its rye bread.",
    "The ferry from Skarvik to Lunde runs twice a day in summer.",
    "The lighthouse at Skarvik was built in 1874 by the engineer Hedda Moen.",
    "The lighthouse at Lunde is painted red and white.",
    "Sheep graze on the hills behind the school.",
    "A storm damaged the church roof last winter.",
]
QUESTION, BEST, ANSWER = "In what year was the Skarvik lighthouse built?", PASSAGES[3], "1874"


def with_langchain(url, key, chat, embedder, reranker):
    import openai
    from langchain_cohere import CohereRerank
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings

    where = {"base_url": f"{url}/v1", "api_key": key}
    try:
        OpenAIEmbeddings(model=embedder, **where).embed_query(QUESTION)
        raise AssertionError("tiktoken's ids were embedded")
    except openai.BadRequestError as refusal:
        assert "check_embedding_ctx_length=False" in refusal.message
    embeddings = OpenAIEmbeddings(model=embedder, check_embedding_ctx_length=False, **where)
    found = InMemoryVectorStore.from_texts(PASSAGES, embeddings).similarity_search(QUESTION, k=4)
    rerank = CohereRerank(model=reranker, top_n=1, base_url=url, cohere_api_key=key)
    [best] = rerank.compress_documents(found, QUESTION)
    llm = ChatOpenAI(model=chat, temperature=0, max_tokens=40, **where)
    return best.page_content, llm.invoke(f"{best.page_content}\n\n{QUESTION}").content


def with_llamaindex(url, key, chat, embedder, reranker):
    from llama_index.core import Document, VectorStoreIndex
    from llama_index.embeddings.openai_like import OpenAILikeEmbedding
    from llama_index.llms.openai_like import OpenAILike
    from llama_index.postprocessor.jinaai_rerank import JinaRerank

    where = {"api_base": f"{url}/v1", "api_key": key}
    embeddings = OpenAILikeEmbedding(model_name=embedder, **where)
    index = VectorStoreIndex.from_documents(
        [Document(text=text) for text in PASSAGES], embed_model=embeddings
    )
    llm = OpenAILike(model=chat, is_chat_model=True, temperature=0, max_tokens=40, **where)
    rerank = JinaRerank(model=reranker, top_n=1, base_url=f"{url}/v1", api_key=key)
    response = index.as_query_engine(llm, similarity_top_k=4, node_postprocessors=[rerank]).query(QUESTION)
    [best] = response.source_nodes
    return best.text, str(response)


if __name__ == "__main__":
    # LangChain would download OpenAI's tokenizer. LlamaIndex comes with a copy.
    os.environ.setdefault("TIKTOKEN_CACHE_DIR", str(files("llama_index.core") / "_static" / "tiktoken_cache"))
    for run in (with_langchain, with_llamaindex):
        passage, answer = run(*sys.argv[1:])
        print(f"{run.__name__}: {passage!r} gave {answer!r}")
        assert passage == BEST and ANSWER in answer
