export { default as KeyvRedis } from "@keyv/redis";
export { Keyv } from "keyv";
