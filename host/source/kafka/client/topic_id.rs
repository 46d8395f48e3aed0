//! A topic's id, for which the rdkafka crate has no call of its own.

use std::ffi::CString;
use std::ptr::null_mut;
use std::time::Duration;

use rdkafka::ClientContext;
use rdkafka::bindings::*;
use rdkafka::client::Client;
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::types::RDKafkaAdminOp;

/// None where the broker is too old to have ids.
pub fn ask(
    client: &Client<impl ClientContext>,
    topic: &str,
    broker: i32,
    patience: Duration,
) -> Result<Option<String>, RDKafkaErrorCode> {
    let name = CString::new(topic).map_err(|_| RDKafkaErrorCode::InvalidTopic)?;
    let (client, millis) = (client.native_ptr(), patience.as_millis() as i32);
    // SAFETY: the client outlives this call. librdkafka copies the name and the options, and each object that is made
    // here is destroyed once, after its last use.
    unsafe {
        let queue = rd_kafka_queue_new(client);
        let topics = rd_kafka_TopicCollection_of_topic_names([name.as_ptr()].as_mut_ptr(), 1);
        let options = rd_kafka_AdminOptions_new(client, RDKafkaAdminOp::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS);
        rd_kafka_AdminOptions_set_request_timeout(options, millis, null_mut(), 0);
        rd_kafka_AdminOptions_set_broker(options, broker, null_mut(), 0);
        rd_kafka_DescribeTopics(client, topics, options, queue);
        let event = rd_kafka_queue_poll(queue, 2 * millis);
        let id = if event.is_null() { Err(RDKafkaErrorCode::OperationTimedOut) } else { read(event) };
        if !event.is_null() {
            rd_kafka_event_destroy(event);
        }
        rd_kafka_AdminOptions_destroy(options);
        rd_kafka_TopicCollection_destroy(topics);
        rd_kafka_queue_destroy(queue);
        id
    }
}

/// # Safety
///
/// `event` must be a live answer to DescribeTopics.
unsafe fn read(event: *mut rd_kafka_event_t) -> Result<Option<String>, RDKafkaErrorCode> {
    let sound = |code: RDKafkaErrorCode| if code == RDKafkaErrorCode::NoError { Ok(()) } else { Err(code) };
    // SAFETY: all of these point into the event, and the list is read only where it has an element.
    unsafe {
        sound(rd_kafka_event_error(event).into())?;
        let mut count = 0;
        let topics = rd_kafka_DescribeTopics_result_topics(rd_kafka_event_DescribeTopics_result(event), &mut count);
        if count == 0 {
            return Err(RDKafkaErrorCode::UnknownTopicOrPartition);
        }
        sound(rd_kafka_error_code(rd_kafka_TopicDescription_error(*topics)).into())?;
        let id = rd_kafka_TopicDescription_topic_id(*topics);
        let (high, low) = (rd_kafka_Uuid_most_significant_bits(id), rd_kafka_Uuid_least_significant_bits(id));
        Ok(((high, low) != (0, 0)).then(|| format!("{high:016x}{low:016x}")))
    }
}
