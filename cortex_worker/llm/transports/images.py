"""The image transport, which shares the rate limiting and accounting of chat calls."""

from collections.abc import AsyncGenerator

from cortex_worker.llm.request import JsonObject, ModelCallFailed
from cortex_worker.llm.transports.litellm import LitellmTransport


class ImageTransport(LitellmTransport):
    """The last message is the prompt, and the reply's text is the image in base64."""

    async def send(self, body: JsonObject, headers: dict[str, str]) -> AsyncGenerator[JsonObject]:
        prompt = body["messages"][-1]["content"]
        reply = await self._call_litellm(
            "aimage_generation", headers, prompt=prompt, response_format="b64_json"
        )
        if not (reply.data and reply.data[0].b64_json):
            raise ModelCallFailed("The provider returned no image.", 400)
        input_tokens, output_tokens = (
            (usage.input_tokens, usage.output_tokens) if (usage := reply.usage) else (0, 0)
        )
        yield {
            "choices": [{"message": {"content": reply.data[0].b64_json}}],
            "usage": {"prompt_tokens": input_tokens, "completion_tokens": output_tokens},
        }
