"""POST /tokenize and /detokenize, with vLLM's field names."""

from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Request, Response

from server.api.app_state import get_app_state
from server.api.json_body import JsonRoute, has_large_body, make_body_parameter
from server.processing.preprocessing import check_token_ids, encode_chat
from server.processing.schemas import DetokenizeRequest, TokenizeRequest

router = APIRouter(route_class=JsonRoute)


@router.post("/tokenize")
async def tokenize(
    request: Request, body: Annotated[TokenizeRequest, make_body_parameter({"prompt": "The capital of France is"})]
) -> Response:
    """The token ids of a prompt or a chat."""
    state = get_app_state(request)
    state.check_model_name(body.model)
    tokenizer = state.model.require_tokenizer("/tokenize")

    def build_response() -> dict[str, Any]:
        if body.prompt is None:
            token_ids = encode_chat(state.model, body)
        else:
            token_ids = tokenizer.encode(body.prompt, body.add_special_tokens)
        return {"tokens": token_ids, "count": len(token_ids), "max_model_len": state.model.info.max_model_len}

    content = await state.run_in_executor_if_large(build_response, has_large_body(request))
    return Response(msgspec.json.encode(content), media_type="application/json")


@router.post("/detokenize")
async def detokenize(
    request: Request, body: Annotated[DetokenizeRequest, make_body_parameter({"tokens": [42, 43, 44]})]
) -> dict[str, str]:
    """The text of token ids, special ones included."""
    state = get_app_state(request)
    state.check_model_name(body.model)
    tokenizer = state.model.require_tokenizer("/detokenize")
    check_token_ids(state.model, body.tokens, "tokens")
    text = await state.run_in_executor_if_large(lambda: tokenizer.decode(body.tokens), has_large_body(request))
    return {"prompt": text}
